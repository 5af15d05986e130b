#include "ops/moe/offload/cpu_share.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <string_view>

#include "core/check.h"

namespace narrows::moe {

std::optional<float> forced_cpu_share() {
  const char* variable = std::getenv("NARROWS_CPU_SHARE");
  if (variable == nullptr || *variable == '\0') return std::nullopt;
  const std::string_view text = variable;
  float share = -1;
  const char* end = std::from_chars(variable, variable + text.size(), share).ptr;
  Check("fused_moe")
      .that(*end == '\0' && share >= 0 && share <= 1, "NARROWS_CPU_SHARE must be a number from 0 to 1, got '", text,
            "'");
  return share;
}

float find_cpu_share(int64_t experts, const std::function<double(float share)>& time) {
  constexpr int64_t kMaxSteps = 10;
  constexpr double kClearlyFaster = 0.95;
  const double gpu = time(0);
  const double cpu = time(1);
  float best = cpu < kClearlyFaster * gpu ? 1 : 0;
  double least = std::min(cpu, kClearlyFaster * gpu);
  const int64_t steps = std::min(experts, kMaxSteps);
  const int64_t balanced = std::lround(static_cast<double>(steps) * gpu / (gpu + cpu));
  for (int64_t step = std::max<int64_t>(balanced - 1, 1); step <= std::min(balanced + 1, steps - 1); ++step) {
    const float share = static_cast<float>(step) / static_cast<float>(steps);
    if (const double taken = time(share); taken < least) {
      best = share;
      least = taken;
    }
  }
  return best;
}

}  // namespace narrows::moe
