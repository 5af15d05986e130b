// The persistent mma.sync GEMM: a multi-stage cp.async pipeline with one barrier for each K block.
#pragma once

#include "cuda/launch.cuh"
#include "kernels/gemm/cuda/stream_k.cuh"
#include "kernels/gemm/sm80/epilogue.cuh"
#include "kernels/gemm/sm80/mainloop.cuh"

namespace narrows::gemm::sm80 {

template <KernelConfig kConfig, DType kType>
__device__ __forceinline__ void run_cta(const Arguments& arguments, uint8_t* memory) {
  using Loop = Mainloop<kConfig, kType>;
  using Slot = StreamKSlot<kConfig.warps(), kConfig.accumulators() / 4, typename Loop::Format::Accum>;
  // The epilogue's scales arrive during the main loop, if it leaves registers for them.
  constexpr bool kLoadsScalesFirst = kConfig.has_spare_registers();
  const Plan& plan = arguments.plan;
  Pipeline<kConfig> pipeline(arguments, memory);
  // Only now, since the kernels after a grouped GEMM count on the list of tiles being complete.
  cuda::pdl_launch_dependents();
  const WarpPlace<kConfig> place;
  const Loop loop(arguments, place);
#pragma unroll 1
  for (int index = 0;; ++index) {
    Tile tile = own_tile(arguments, index);
    if (tile.tokens == 0) return;
    Epilogue<kConfig, Loop::Format::kOutputExponent> epilogue(arguments.params);
    if (kLoadsScalesFirst) epilogue.load_scales(arguments, place, tile);
    const bool has_tokens = kConfig.warp_tokens == kConfig.tokens || place.first_token() < tile.tokens;
    typename Loop::Accumulators acc = {};
    pipeline.wait();
    has_tokens ? loop.run(pipeline, tile.k_end - tile.k_begin, acc) : pipeline.skip(tile.k_end - tile.k_begin);

    // The largest accumulators leave no registers to keep the tile in.
    if constexpr (kConfig.accumulators() * (Loop::Format::kPromotes ? 2 : 1) > 64) {
      cuda::make_opaque(index);
      tile = own_tile(arguments, index);
    }
    // Nor any for the addresses below, which the compiler would compute only once.
    const WarpPlace<kConfig> own = kConfig.accumulators() > 64 ? WarpPlace<kConfig>(opaque(threadIdx.x)) : place;
    const int live = (tile.tokens - own.first_token() + 7) / 8 * kConfig.channel_fragments();
    const Slot slot(arguments.stream_k, static_cast<int>(blockIdx.x), own.warp, own.lane, live);
    if (tile.k_end < plan.scheduler.k_blocks) {
      slot.store(acc);
      if (own.lane == 0) slot.publish();
      __syncwarp();
      continue;
    }
    if (!kLoadsScalesFirst) epilogue.load_scales(arguments, own, tile);
    epilogue.share_scales(own, pipeline.empty_stage());
    if (tile.k_begin > 0)
      slot.template add_earlier<kConfig.tokens == 64 ? 32 : 16>(plan.scheduler.ctas_before(tile), acc);
    if (has_tokens) epilogue.store(own, tile, acc);
  }
}

template <WeightFormat kFormat, int kShape, DType kType>
__global__ void __launch_bounds__(kKernelConfig<kFormat, kShape>.threads(),
                                  kKernelConfig<kFormat, kShape>.max_ctas_per_sm())
    gemm_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(kRowBytes) uint8_t stages[];
  run_cta<kKernelConfig<kFormat, kShape>, kType>(arguments, stages);
}

template <WeightFormat kFormat, int kShape = 0>
void launch_shape(const Arguments& arguments, void* stream) {
  if constexpr (kShape < kTileShapeCount) {
    constexpr KernelConfig kConfig = kKernelConfig<kFormat, kShape>;
    if (arguments.plan.shape != kShape) return launch_shape<kFormat, kShape + 1>(arguments, stream);
    if constexpr (kConfig.is_compiled()) {
      auto kernel = gemm_kernel<kFormat, kShape, DType::kBFloat16>;
      if constexpr (kConfig.traits.token_bytes == 2 || kConfig.traits.is_unquantized) {
        if (arguments.params.a_dtype == DType::kFloat16) kernel = gemm_kernel<kFormat, kShape, DType::kFloat16>;
      }
      const Plan& plan = arguments.plan;
      cuda::launch(kernel,
                   {.blocks = plan.scheduler.clusters,
                    .threads = kConfig.threads(),
                    .shared_bytes = plan.shared_bytes,
                    .max_shared_carveout = true},
                   stream, arguments);
    }
  }
}

template <WeightFormat kFormat>
void launch(const Arguments& arguments, void* stream) {
  launch_shape<kFormat>(arguments, stream);
}

}  // namespace narrows::gemm::sm80
