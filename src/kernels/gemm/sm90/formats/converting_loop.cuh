// The K loop for four-bit weights whose WGMMAs need promotion after every K block.
#pragma once

#include "cuda/registers.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "kernels/gemm/sm90/formats/thread_rows.cuh"
#include "kernels/gemm/sm90/ping_pong.cuh"
#include "kernels/gemm/sm90/pipeline.cuh"

namespace narrows::gemm::sm90 {

/// A thread's two rows of one K block, each with a word of group scales.
struct PackedKBlock {
  uint4 codes[2];
  uint32_t scales[2];
  int stage;
};

/// A thread's weights of one K block, and the factors of its two rows' promotion.
struct ConvertedKBlock {
  cuda::RegisterOperand operands[kStepsPerKBlock];
  float row_scales[2] = {1, 1};
  int stage;
};

/// A `Converter` has the type `Partial` of the WGMMA's accumulator, `convert(packed, converted)`, and
/// `promote(partial, row_scale, acc)`, which returns the new accumulator.
///
/// Where registers allow, a warpgroup converts the next K block while its own WGMMAs run. It then promotes while the
/// other warpgroup's do. Wide dense tiles also read the codes of the one after that.
template <class Converter, KernelConfig kConfig>
__device__ __forceinline__ void run_converting_loop(const Cta<kConfig>& cta, PipelineConsumer<kConfig>& pipeline,
                                                    const Tile& tile, float (&acc)[kConfig.block_n / 2]) {
  // A wide tile has registers for only half of the partial accumulator, and so is split along N.
  constexpr int kParts = kConfig.block_n > 176 ? 2 : 1;
  constexpr int kRegisters = kConfig.block_n / 2 / kParts;
  constexpr bool kConvertsAhead = (!kConfig.fits_two_ctas() || kConfig.block_n == 16) && kConfig.block_n <= 144;
  // Reading ahead hides the latency of shared loads, but holds one more stage, and a grouped GEMM has few.
  constexpr bool kReadsAhead = kConfig.block_n > 64 && !kConfig.grouped;
  const ThreadRows<kConfig, uint32_t> rows(cta);
  const PingPongBarrier<(kConfig.block_n > 64)> ping_pong(cta.warp);
  typename Converter::Partial partial_acc[kRegisters] = {};
  int remaining = tile.k_end - tile.k_begin;
  PackedKBlock packed;
  const auto read_next = [&]() __attribute__((always_inline)) {
    packed.stage = pipeline.wait();
    packed.scales[0] = rows.scale(packed.stage, 0), packed.scales[1] = rows.scale(packed.stage, 1);
    rows.read(packed.stage, packed.codes);
  };
  const auto convert_next = [&](ConvertedKBlock & to) __attribute__((always_inline)) {
    if constexpr (!kReadsAhead) read_next();
    Converter::convert(packed, to);
    to.stage = packed.stage;
#pragma unroll
    for (cuda::RegisterOperand& operand : to.operands) cuda::fence_operand(operand.words);
  };
  const auto multiply = [&](ConvertedKBlock & now, ConvertedKBlock & next) __attribute__((always_inline)) {
    --remaining;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      ping_pong.wait();
      cuda::fence_operand(partial_acc);
      cuda::wgmma_fence();
#pragma unroll
      for (int step = 0; step < kStepsPerKBlock; ++step) {
        cuda::wgmma(partial_acc, now.operands[step], pipeline.b(now.stage, part * 2 * kRegisters), step, step > 0);
      }
      cuda::wgmma_commit();
      ping_pong.arrive();
      if (kConvertsAhead && part + 1 == kParts && remaining > 0) convert_next(next);
      if (kReadsAhead && part + 1 == kParts && remaining > (kConvertsAhead ? 1 : 0)) read_next();
      cuda::wgmma_wait<0>();
      cuda::fence_operand(partial_acc);
      if (part + 1 == kParts) pipeline.release(now.stage);
      auto& own = reinterpret_cast<float(&)[kRegisters]>(acc[part * kRegisters]);
#pragma unroll
      for (int i = 0; i < kRegisters; ++i)
        own[i] = Converter::promote(partial_acc[i], now.row_scales[i / 2 % 2], own[i]);
      cuda::fence_operand(own);
    }
  };
  ConvertedKBlock even;
  // If it were undefined on some path, ptxas would keep its registers live through the loops of every other N.
  ConvertedKBlock odd = {};
  if constexpr (kReadsAhead) read_next();
  if constexpr (kConvertsAhead) {
    convert_next(even);
    if (kReadsAhead && remaining > 1) read_next();
  }
#pragma unroll 1
  while (remaining > 0) {
    if constexpr (!kConvertsAhead) convert_next(even);
    multiply(even, odd);
    if constexpr (kConvertsAhead) {
      if (remaining == 0) break;
      multiply(odd, even);
    }
  }
}

}  // namespace narrows::gemm::sm90
