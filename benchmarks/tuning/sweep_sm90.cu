// Looks for steps in the choice of launch plans: times `linear` from 1 to 8192 tokens, on the layers of three models,
// in each scheme.
//
// Writes CSV. `step` is a row's time over the least time of any larger number of tokens, so it should not be much above
// 1. The last line names the worst step. Any arguments are the schemes to sweep.
#include <array>
#include <cstdio>
#include <string>

#include "cold_layer.cuh"
#include "core/check.h"

namespace narrows {
namespace {

/// N and K.
constexpr std::array<std::array<int64_t, 2>, 13> kLayers = {{
    {6144, 4096},
    {4096, 4096},
    {28672, 4096},
    {4096, 14336},  // Llama 3 8B
    {6144, 2560},
    {2560, 4096},
    {19456, 2560},
    {2560, 9728},  // Qwen3 4B
    {2112, 7168},
    {24576, 1536},
    {7168, 16384},
    {4096, 7168},
    {7168, 2048}  // DeepSeek V3
}};

/// Both sides of the edges of the tiles.
constexpr std::array<int64_t, 32> kTokens = {1,   4,   8,   16,   17,   32,   33,   48,   64,   65,  96,
                                             97,  128, 129, 160,  192,  193,  256,  257,  320,  384, 385,
                                             512, 513, 768, 1024, 1025, 1536, 2048, 2049, 4096, 8192};

struct Step {
  double ratio = 0;
  std::string point;
};

Step sweep(const std::string& scheme, int64_t n, int64_t k) {
  ColdLayer layer(scheme, kTokens.back(), n, k);
  std::vector<double> times;
  for (const int64_t tokens : kTokens) times.push_back(layer.microseconds(tokens));
  Step worst;
  for (size_t i = 0; i < kTokens.size(); ++i) {
    const double ratio = times[i] / *std::min_element(times.begin() + i, times.end());
    const std::string point = concat(scheme, ',', kTokens[i], ',', n, ',', k, ',', layer.kernel(kTokens[i]));
    std::printf("%s,%.2f,%.3f\n", point.c_str(), times[i], ratio);
    if (ratio > worst.ratio) worst = {ratio, point};
  }
  std::fflush(stdout);
  return worst;
}

}  // namespace
}  // namespace narrows

int main(int count, char** arguments) {
  std::vector<std::string> schemes(arguments + 1, arguments + count);
  // fp8_per_tensor has the kernels of fp8_per_channel.
  if (schemes.empty()) schemes = {"w8a8_dynamic", "w8a8_static", "w4a8_dynamic", "fp8_per_channel", "fp8_block"};
  std::puts("scheme,m,n,k,kernel,us,step");
  narrows::Step worst;
  for (const std::string& scheme : schemes) {
    for (const auto& [n, k] : narrows::kLayers) {
      const narrows::Step step = narrows::sweep(scheme, n, k);
      if (step.ratio > worst.ratio) worst = step;
    }
  }
  std::printf("# The worst step is %.3f, at %s\n", worst.ratio, worst.point.c_str());
}
