// The persistent mma.sync GEMM: a multi-stage cp.async pipeline with one barrier for each K block.
#pragma once

#include "cuda/launch.cuh"
#include "kernels/gemm/cuda/stream_k.cuh"
#include "kernels/gemm/sm80/epilogue.cuh"
#include "kernels/gemm/sm80/mainloop.cuh"
#include "kernels/gemm/sm80/producer.cuh"

namespace narrows::gemm::sm80 {

template <KernelConfig kConfig, DType kType>
__device__ __forceinline__ void run_cta(const Arguments& arguments, uint8_t* memory) {
  using Loop = Mainloop<kConfig, kType>;
  using Slot = StreamKSlot<kConfig.warps(), kConfig.accumulators() / 4, typename Loop::Format::Accum>;
  // A narrow tile is bound by its loads. Another's copies would hold up its ldmatrix if they issued at once.
  constexpr bool kCopiesFirst = kConfig.is_narrow();
  // The epilogue's scales arrive during the main loop, if it leaves registers for them.
  constexpr bool kLoadsScalesFirst = kConfig.accumulators() <= 64;
  const Plan& plan = arguments.plan;
  Producer<kConfig> producer(arguments, cuda::shared_address(memory));
  // Only now, since the kernels after a grouped GEMM count on the list of tiles being complete.
  cuda::pdl_launch_dependents();
  const WarpPlace<kConfig> place;
  const Loop loop(arguments, place);
  // Byte offsets of the stage to read, and of the one before it, which is the one to fill.
  const int last_stage = kept<kConfig>((plan.stages - 1) * plan.stage_bytes);
  int stage = 0;
  int previous = last_stage;
#pragma unroll 1
  for (int index = 0;; ++index) {
    Tile tile = own_tile(arguments, index);
    if (tile.tokens == 0) return;
    Epilogue<kConfig, Loop::Format::kOutputExponent> epilogue(arguments.params);
    if (kLoadsScalesFirst) epilogue.load_scales(arguments, tile);
    const bool has_tokens = kConfig.warp_tokens == kConfig.tokens || place.first_token() < tile.tokens;
    typename Loop::Accumulators acc = {};
#pragma unroll 1
    for (int left = tile.k_end - tile.k_begin; left > 0; --left) {
      cuda::cp_async_wait<kConfig.max_stages() - 2>(plan.stages - 2);
      __syncthreads();
      const uint32_t empty = cuda::shared_address(memory) + previous;
      if (kCopiesFirst || !has_tokens) producer.template copy<Operands::kBoth>(empty);
      if (has_tokens) {
        loop.multiply(memory + stage, acc, [&](int quarter) {
          if (!kCopiesFirst && quarter == 0) producer.template copy<Operands::kWeights>(empty);
          if (!kCopiesFirst && quarter == 1) producer.template copy<Operands::kTokens>(empty);
        });
      }
      previous = stage;
      stage = stage == last_stage ? 0 : stage + plan.stage_bytes;
      producer.advance();
    }

    // The largest accumulators leave no registers to keep the tile in.
    if constexpr (kConfig.accumulators() * (Loop::Format::kPromotes ? 2 : 1) > 64) {
      cuda::make_opaque(index);
      tile = own_tile(arguments, index);
    }
    // Nor any for the addresses below, which the compiler would compute only once.
    WarpPlace<kConfig> own = place;
    if constexpr (kConfig.warp_channels > 32) cuda::make_opaque(own.warp), cuda::make_opaque(own.lane);
    const int live = (tile.tokens - own.first_token() + 7) / 8 * kConfig.channel_fragments();
    const Slot slot(arguments.stream_k, static_cast<int>(blockIdx.x), own.warp, own.lane, live);
    if (tile.k_end < plan.scheduler.k_blocks) {
      slot.store(acc);
      if (own.lane == 0) slot.publish();
      __syncwarp();
      continue;
    }
    if (!kLoadsScalesFirst) epilogue.load_scales(arguments, tile);
    epilogue.share_scales(memory + previous);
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
                    .shared_bytes = plan.shared_bytes(),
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
