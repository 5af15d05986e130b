// How much of a call's experts the CPU takes, from 0 to 1.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

namespace narrows::moe {

/// NARROWS_CPU_SHARE, as it is now. Throws std::invalid_argument if that is no number from 0 to 1.
std::optional<float> forced_cpu_share();

/// Times the GPU alone, the CPU alone, and the shares around the one at which both would end together, for a call
/// with about so many `experts`. The GPU alone wins unless another is clearly faster, as it gives the usual bits.
float find_cpu_share(int64_t experts, const std::function<double(float share)>& time);

}  // namespace narrows::moe
