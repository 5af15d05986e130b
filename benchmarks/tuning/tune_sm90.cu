// Times `linear` under every plausible launch plan, to calibrate the cost models in
// src/kernels/gemm/sm90/heuristics.cpp.
//
// Reads lines of "scheme M N K" from standard input and writes CSV. `difference` is the largest gap between a plan's
// result and the default plan's, relative to the largest result. The default plan's row has block_n 0. The other plans
// overlap their neighbours as that one does. With --isolated, each call quantizes its own input outside a PDL chain.
#include <cstdio>
#include <iostream>

#include "cold_layer.cuh"
#include "kernels/gemm/operands.h"
#include "kernels/gemm/sm90/plan.h"

namespace narrows {
namespace {

namespace sm90 = gemm::sm90;

bool is_plausible(const GemmParams& params, const cuda::DeviceProps& gpu, const sm90::TileConfig& tile) {
  const std::optional<sm90::Plan> plan = sm90::make_plan(params, gpu, tile);
  if (!plan || (tile.multicast > 1 && params.m <= 128) || (params.m > 1024 && tile.block_n < 128)) return false;
  const int64_t tokens = plan->scheduler.tile_tokens;
  const bool is_too_wide = tile.swap_ab && tokens > 16 && tokens > 2 * params.m;
  if (4 * tokens < std::min<int64_t>(params.m, 384) || is_too_wide) return false;
  return tile.split_k == 1 ||
         plan->scheduler.clusters * plan->scheduler.cluster_size() <= gpu.sm_count * tile.ctas_per_sm;
}

std::vector<sm90::TileConfig> plausible_tiles(const GemmParams& params) {
  const cuda::DeviceProps& gpu = cuda::device_props(kGpu.index);
  sm90::TileConfig tile = sm90::choose_tile_config(params, gpu);
  std::vector<sm90::TileConfig> tiles;
  for (int block_n = 16; block_n <= 256; block_n += 16) {
    for (int bits = 0; bits < 128; ++bits) {
      tile.block_n = block_n;
      tile.split_k = (bits & 7) + 1;
      tile.swap_ab = (bits & 8) == 0;
      tile.multicast = (bits & 16) != 0 ? 2 : 1;
      tile.ctas_per_sm = (bits & 32) != 0 ? 2 : 1;
      tile.stream_k = (bits & 64) != 0;
      if (is_plausible(params, gpu, tile)) tiles.push_back(tile);
    }
  }
  return tiles;
}

void tune(const std::string& scheme, long m, long n, long k, bool is_isolated) {
  ColdLayer layer(scheme, m, n, k);
  layer.force_kernel("sm90");
  if (is_isolated) layer.isolate();
  const Tensor wanted = random_matrix(m, n);
  const auto report = [&](const sm90::TileConfig& tile, double microseconds) {
    std::printf("%s,%ld,%ld,%ld,%d,%d,%d,%d,%d,%d,%.2f,%.2g\n", scheme.c_str(), m, n, k, tile.block_n, tile.swap_ab,
                tile.multicast, tile.split_k, tile.stream_k, tile.ctas_per_sm, microseconds,
                difference(layer.out(), wanted));
    std::fflush(stdout);
  };
  sm90::force_tile_config(std::nullopt);
  const double by_default = layer.microseconds(m);
  ok(cudaMemcpy(wanted.data, layer.out().data, 2 * wanted.numel(), cudaMemcpyDeviceToDevice));
  report({.block_n = 0}, by_default);

  GemmParams params = describe_gemm(layer.weight(), m);
  params.out_dtype = DType::kBFloat16;
  params.has_quantized_input = !is_isolated && accepts_quantized_input(layer.weight());
  for (const sm90::TileConfig& tile : plausible_tiles(params)) {
    sm90::force_tile_config(tile);
    report(tile, layer.microseconds(m));
  }
}

}  // namespace
}  // namespace narrows

int main(int count, char** arguments) {
  const bool is_isolated = count > 1 && std::string_view(arguments[1]) == "--isolated";
  std::puts("scheme,m,n,k,block_n,swap_ab,multicast,split_k,stream_k,ctas_per_sm,us,difference");
  std::string scheme;
  for (long m, n, k; std::cin >> scheme >> m >> n >> k;) narrows::tune(scheme, m, n, k, is_isolated);
}
