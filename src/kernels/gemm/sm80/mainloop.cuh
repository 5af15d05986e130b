// A warp's MMAs for one tile. Each K block is four quarters of 32 columns.
//
// A weight format specializes Weights, in formats/<name>.cuh. It is made of (b, group_bytes, place), and has:
//
//   Accum, Partial        the types of the accumulator and of the MMA's. Without promotion they are one register.
//   kOutputExponent       as in cuda/output_exponents.h
//   read(stage)           starts a K block
//   fragment(quarter, i, operands)
//                         channel fragment i as the A operand of each of the quarter's MMAs, one for each token byte
//   mma(partial, a, b)
//   kPromotes             whether the MMAs add to a second, partial accumulator
//   kPartialStart, promotion(quarter)
//                         with promotion: reads the scales, and returns a function of (partial, acc). That adds
//                         `partial` to `acc` if it is time, and resets it unless the block ends.
//   has_usual_scales(), assume_usual_scales()
//                         optional: the scales' usual layout, for which the loop is compiled a second time
#pragma once

#include "cuda/mma_sync.cuh"
#include "cuda/shared_memory.cuh"
#include "kernels/gemm/sm80/pipeline.cuh"

namespace narrows::gemm::sm80 {

/// kType is that of 16-bit operands.
template <KernelConfig kConfig, DType kType>
class Weights;

struct Operand {
  uint32_t words[4];
};

/// Where one K block lies in shared memory.
struct Stage {
  const uint8_t* weights;
  /// The group scales of each 128 channels, or each channel's block scale.
  const uint8_t* scales;
  /// Each token's block scale.
  const float* token_scales;
};

/// The bytes of a row that one MMA takes.
inline constexpr int kStepBytes = 32;
inline constexpr int kRowSteps = kRowBytes / kStepBytes;

/// The loop is software-pipelined. Each batch of MMAs runs while the next batch's operands load, so a K block's barrier
/// comes before its last batch.
template <KernelConfig kConfig, DType kType>
class Mainloop {
 public:
  using Format = Weights<kConfig, kType>;
  using Accumulators = typename Format::Accum[kConfig.accumulators()];

  __device__ __forceinline__ Mainloop(const Arguments& arguments, const WarpPlace<kConfig>& place)
      : weights_(arguments.params.b, arguments.plan.group_bytes, place),
        // An ldmatrix loads one step of two token fragments.
        tokens_(
            opaque(kConfig.tokens_offset() +
                   swizzled_offset(place.first_token() + place.lane / 16 * 8 + place.lane % 8, place.lane / 8 % 2))) {}

  __device__ __forceinline__ void run(Pipeline<kConfig>& pipeline, int k_blocks, Accumulators& acc) const {
    if constexpr (requires { weights_.has_usual_scales(); } && !kConfig.is_narrow()) {
      if (weights_.has_usual_scales()) {
        Format usual = weights_;
        usual.assume_usual_scales();
        return run(usual, pipeline, k_blocks, acc);
      }
    }
    run(weights_, pipeline, k_blocks, acc);
  }

 private:
  static constexpr int kFragments = kConfig.channel_fragments();
  static constexpr int kQuarterSteps = kConfig.traits.token_bytes;
  /// A batch is a warp's MMAs for one K step of up to 64 tokens. Their B operands take so many ldmatrix.
  static constexpr int kBatchLoads = smaller(kConfig.token_fragments() / 2, 4);
  static constexpr int kStepBatches = kConfig.token_fragments() / 2 / kBatchLoads;
  static constexpr int kQuarterBatches = kQuarterSteps * kStepBatches;
  static constexpr int kBatches = kRowSteps * kQuarterBatches;
  /// A burst of many cp.async would delay the ldmatrix behind it, so they are spread over a K block's first three
  /// quarters. A narrow tile is bound by its loads, and issues them all at once.
  static constexpr int kCopyParts = kConfig.is_narrow() || Producer<kConfig>::kChunks <= 8 ? 1 : 3;

  /// The operands of this batch and of the next.
  struct Registers {
    Format weights;
    uint32_t tokens = 0;
    Operand a[2][kFragments][kQuarterSteps];
    uint32_t b[2][kBatchLoads][4];

    __device__ __forceinline__ void load_a(int quarter) {
#pragma unroll
      for (int i = 0; i < kFragments; ++i) weights.fragment(quarter, i, a[quarter % 2][i]);
    }

    __device__ __forceinline__ void load_b(int batch) {
      const int step = batch / kStepBatches;
      const uint32_t first = (tokens ^ step % kRowSteps * kStepBytes) + step / kRowSteps * kConfig.tokens * kRowBytes;
#pragma unroll
      for (int j = 0; j < kBatchLoads; ++j) {
        cuda::ldmatrix_x4(b[batch % 2][j], first + (batch % kStepBatches * kBatchLoads + j) * 16 * kRowBytes);
      }
    }

    __device__ __forceinline__ void multiply(int batch, typename Format::Partial* acc) const {
      acc += batch % kStepBatches * kBatchLoads * 8 * kFragments;
      const auto& weight_operands = a[batch / kQuarterBatches % 2];
#pragma unroll
      for (int j = 0; j < 2 * kBatchLoads; ++j) {
#pragma unroll
        for (int i = 0; i < kFragments; ++i) {
          Format::mma(acc + 4 * (j * kFragments + i), weight_operands[i][batch / kStepBatches % kQuarterSteps].words,
                      b[batch % 2][j / 2] + j % 2 * 2);
        }
      }
    }
  };

  /// Weights that need converting are in registers after `read`, and so have no latency to hide.
  __device__ __forceinline__ void start_k_block(const Format& unread, const uint8_t* stage,
                                                Registers& registers) const {
    const uint8_t* scales = stage + kConfig.scales_offset();
    registers.weights = unread;
    registers.weights.read({stage, scales, reinterpret_cast<const float*>(scales) + kConfig.channels});
    registers.tokens = cuda::shared_address(stage) + tokens_;
    if constexpr (!kConfig.traits.converts_weights) registers.load_a(0);
    registers.load_b(0);
  }

  __device__ __forceinline__ void run(const Format& unread, Pipeline<kConfig>& pipeline, int k_blocks,
                                      Accumulators& acc) const {
    Registers registers = {unread};
    start_k_block(unread, pipeline.stage(), registers);
#pragma unroll 1
    for (; k_blocks > 0; --k_blocks) {
      [[maybe_unused]] typename Format::Partial partial[kConfig.accumulators()];
      if constexpr (Format::kPromotes) {
#pragma unroll
        for (auto& each : partial) each = Format::kPartialStart;
      }
      if constexpr (kConfig.traits.converts_weights) registers.load_a(0);
#pragma unroll
      for (int batch = 0; batch < kBatches; ++batch) {
        const int next = batch + 1;
        const auto load_next = [&] {
          if (next == kBatches) {
            // After a tile's last K block this reads the next tile's first, and drops it.
            pipeline.release();
            return start_k_block(unread, pipeline.stage(), registers);
          }
          if (next % kQuarterBatches == 0) registers.load_a(next / kQuarterBatches);
          registers.load_b(next);
          if (batch % kQuarterBatches == 0 && batch / kQuarterBatches < kCopyParts)
            pipeline.template refill<kCopyParts>(batch / kQuarterBatches);
        };
        if constexpr (Format::kPromotes) {
          const auto promote = registers.weights.promotion(batch / kQuarterBatches);
          load_next();
          registers.multiply(batch, partial);
          if (next % kQuarterBatches == 0) promote(partial, acc);
        } else {
          load_next();
          registers.multiply(batch, acc);
        }
      }
      pipeline.advance();
    }
  }

  Format weights_;
  int tokens_;
};

}  // namespace narrows::gemm::sm80
