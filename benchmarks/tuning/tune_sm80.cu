// Times isolated calls of `linear` under every plausible tile of the mma.sync family, to calibrate the cost model in
// src/kernels/gemm/sm80/heuristics.cpp. It needs a Hopper GPU, whose own kernel is the yardstick.
//
// Reads lines of "scheme M N K" from standard input and writes CSV. `difference` is the largest gap between a result
// and the sm90 kernel's, relative to the largest result. The default plan's row has the shape -1.
#include <cstdio>
#include <iostream>

#include "cold_layer.cuh"
#include "kernels/gemm/sm80/plan.h"

namespace narrows {
namespace {

namespace sm80 = gemm::sm80;

std::vector<sm80::TileConfig> plausible_tiles(const GemmParams& params) {
  const cuda::DeviceProps& gpu = cuda::device_props(kGpu.index);
  std::vector<sm80::TileConfig> tiles;
  for (int shape = 0; shape < sm80::kTileShapeCount; ++shape) {
    const int64_t tokens = sm80::kTileShapes.at(shape).tokens;
    if (2 * tokens < std::min<int64_t>(params.m, 128) || (tokens > 16 && tokens >= 2 * params.m)) continue;
    for (int bits = 0; bits < 12; ++bits) {
      const sm80::TileConfig tile = {shape, 1 + bits / 4, (bits & 1) != 0, (bits & 2) != 0 ? 3 : 1};
      if ((tile.stream_k && params.m > 512) || (tile.early_stages > 1 && (params.m > 128 || params.a_is_float)))
        continue;
      if (sm80::make_plan(params, gpu, tile)) tiles.push_back(tile);
    }
  }
  return tiles;
}

void tune(const std::string& scheme, long m, long n, long k) {
  ColdLayer layer(scheme, m, n, k);
  layer.isolate();
  const double hopper = layer.microseconds(m);
  const Tensor wanted = random_matrix(m, n);
  ok(cudaMemcpy(wanted.data, layer.out().data, 2 * wanted.numel(), cudaMemcpyDeviceToDevice));
  layer.force_kernel("sm80");
  const auto report = [&](const sm80::TileConfig& tile) {
    sm80::force_tile_config(tile.shape < 0 ? std::nullopt : std::optional(tile));
    const double microseconds = layer.microseconds(m);
    std::printf("%s,%ld,%ld,%ld,%d,%d,%d,%d,%.2f,%.2f,%.2g\n", scheme.c_str(), m, n, k, tile.shape, tile.ctas_per_sm,
                tile.stream_k, tile.early_stages, microseconds, hopper, difference(layer.out(), wanted));
    std::fflush(stdout);
  };
  report({.shape = -1});
  for (const sm80::TileConfig& tile : plausible_tiles(describe_gemm(layer.weight(), m))) report(tile);
}

}  // namespace
}  // namespace narrows

int main() {
  std::puts("scheme,m,n,k,shape,ctas_per_sm,stream_k,early_stages,us,sm90_us,difference");
  std::string scheme;
  for (long m, n, k; std::cin >> scheme >> m >> n >> k;) narrows::tune(scheme, m, n, k);
}
