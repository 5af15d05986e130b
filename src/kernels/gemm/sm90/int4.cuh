// Four-bit weights × int8. Each thread reads its own codes, in CodeLayout::kFragments, widens them to int8 in registers
// and hands them to the tensor cores from there.
#pragma once

#include "cuda/registers.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/warp.cuh"
#include "kernels/gemm/sm90/main_loop.cuh"

namespace narrows::sm90 {

/// Turns four codes, stored plus 8 in the low halves of a word's bytes, into int8 times an integer scale. One
/// multiplication serves all four: each byte ends as code · scale + 128, within 0 to 255, so no carry is left over.
class Widener {
 public:
  __device__ __forceinline__ explicit Widener(int scale = 1)
      : scale_(scale), offset_(0x80808080U - scale_ * 0x08080808U) {}

  __device__ __forceinline__ uint32_t operator()(uint32_t word) const {
    // Left to itself, the compiler factors the scale out of the offset, which costs an addition a word.
    uint32_t biased;
    asm("mad.lo.u32 %0, %1, %2, %3;" : "=r"(biased) : "r"(word & 0x0F0F0F0FU), "r"(scale_), "r"(offset_));
    return biased ^ 0x80808080U;
  }

 private:
  uint32_t scale_;
  uint32_t offset_;
};

/// One step of the four in `halves`, for a thread's upper and lower row.
__device__ __forceinline__ cuda::RegisterOperand widen_step(const uint4 (&halves)[2], int step, const Widener& upper,
                                                            const Widener& lower) {
  const uint4& codes = halves[step / 2];
  const uint2 words = step % 2 == 0 ? uint2{codes.x, codes.y} : uint2{codes.z, codes.w};
  cuda::RegisterOperand operand = {{upper(words.x), lower(words.y), upper(words.x >> 4), lower(words.y >> 4)}};
  cuda::fence_operand(operand.words);
  return operand;
}

/// A thread's codes for the steps 2 · half and 2 · half + 1.
template <Variant kVariant>
__device__ __forceinline__ uint4 read_codes(const Block<kVariant>& block, int stage, int half) {
  return reinterpret_cast<const uint4*>(block.weights(stage))[(block.warp * 2 + half) * cuda::kWarpSize + block.lane];
}

/// Of a gated tile, a warp takes eight gates from the stage's first half and their up projections from the second.
template <Variant kVariant>
__device__ __forceinline__ uint4 read_gated_codes(const Block<kVariant>& block, int stage, int half) {
  const auto* lines = reinterpret_cast<const uint4*>(block.weights(stage));
  const int index = (block.warp / 2 * 2 + half) * cuda::kWarpSize + block.lane;
  const uint4 gates = lines[index];
  const uint4 ups = lines[index + Block<kVariant>::kWeightBytes / 2 / sizeof(uint4)];
  return block.warp % 2 == 0 ? uint4{gates.x, ups.x, gates.z, ups.z} : uint4{gates.y, ups.y, gates.w, ups.w};
}

/// Integer group scales go into the codes, so that one int32 sum runs over all of K.
template <Variant kVariant>
struct IntegerGroups {
  using Sum = uint32_t;

  /// kSteps = 0 leaves the size of a group to run time.
  template <int kSteps>
  static __device__ __forceinline__ void add_groups(const Block<kVariant>& block, StageReader<kVariant>& reader,
                                                    const Tile& tile, Sum (&sums)[kVariant.width / 2]) {
    const int groups = kSteps == 0 ? block.layout().scale_bytes / kLeftLines : kStepsPerSlice / larger(kSteps, 1);
    const bool per_channel = groups <= 1 && block.layout().scale_bytes == 0;
    const bool gated = block.is_gated();
    const auto* scales =
        reinterpret_cast<const int8_t*>(block.scales(0)) + (gated ? block.warp * 8 + block.lane / 4 : block.own_left());
    const int lower_row = gated ? kWarpgroupLines : 8;
    cuda::RegisterOperand operands[kStepsPerSlice];
    int previous = 0;
    cuda::fence_operand(sums);
#pragma unroll 1
    for (int slice = tile.first_slice; slice < tile.last_slice; ++slice) {
      const int stage = reader.acquire();
      uint4 halves[2];
      if (gated) {
        halves[0] = read_gated_codes(block, stage, 0), halves[1] = read_gated_codes(block, stage, 1);
      } else {
        halves[0] = read_codes(block, stage, 0), halves[1] = read_codes(block, stage, 1);
      }
      const auto widener = [&](int step, int row) {
        return Widener(per_channel ? 1 : scales[(stage * groups + step * groups / kStepsPerSlice) * kLeftLines + row]);
      };
      Widener upper;
      Widener lower;
      // Half a slice is widened while the half before it is multiplied.
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int step = 2 * half; step < 2 * half + 2; ++step) {
          if (step == 0 || groups >= (step == 2 ? 2 : kStepsPerSlice)) {  // A group starts.
            upper = widener(step, 0), lower = widener(step, lower_row);
          }
          operands[step] = widen_step(halves, step, upper, lower);
        }
        cuda::wgmma_fence();
        cuda::wgmma(sums, operands[2 * half], reader.right(stage), 2 * half, true);
        cuda::wgmma(sums, operands[2 * half + 1], reader.right(stage), 2 * half + 1, true);
        cuda::wgmma_commit();
        cuda::wgmma_wait<1>();
        if (half == 0 && slice > tile.first_slice) reader.release(previous);
      }
      previous = stage;
    }
    cuda::wgmma_wait<0>();
    cuda::fence_operand(sums);
    reader.release(previous);
  }
};

/// Float group scales apply as each group's exact sum is folded into a float32 total.
template <Variant kVariant>
struct FloatGroups {
  using Sum = float;

  template <int kSteps>
  static __device__ __forceinline__ void add_groups(const Block<kVariant>& block, StageReader<kVariant>& reader,
                                                    const Tile& tile, Sum (&sums)[kVariant.width / 2]) {
    uint32_t partial[kVariant.width / 2] = {};
    for (int slice = tile.first_slice; slice < tile.last_slice; ++slice) {
      const int stage = reader.acquire();
      const float* scales = reinterpret_cast<const float*>(block.scales(stage)) + block.own_left();
      const uint4 halves[2] = {read_codes(block, stage, 0), read_codes(block, stage, 1)};
#pragma unroll
      for (int group = 0; group < kStepsPerSlice / kSteps; ++group) {
        cuda::RegisterOperand operands[kSteps];
#pragma unroll
        for (int i = 0; i < kSteps; ++i) operands[i] = widen_step(halves, group * kSteps + i, Widener(), Widener());
        cuda::fence_operand(partial);
        cuda::wgmma_fence();
#pragma unroll
        for (int i = 0; i < kSteps; ++i)
          cuda::wgmma(partial, operands[i], reader.right(stage), group * kSteps + i, i > 0);
        cuda::wgmma_commit();
        const float row_scales[2] = {scales[group * kLeftLines], scales[group * kLeftLines + 8]};
        cuda::wgmma_wait<0>();
        cuda::fence_operand(partial);
#pragma unroll
        for (int i = 0; i < kVariant.width / 2; ++i) {
          sums[i] = fmaf(static_cast<float>(static_cast<int32_t>(partial[i])), row_scales[i / 2 % 2], sums[i]);
        }
      }
      reader.release(stage);
    }
  }
};

/// Compiles the loop once for each number of steps that a group can have within a slice.
template <Variant kVariant>
requires(kVariant.has_four_bit_weights()) struct Multiplier<kVariant> {
  using Groups = std::conditional_t<kVariant.kind == GemmKind::kInt4, IntegerGroups<kVariant>, FloatGroups<kVariant>>;
  using Sum = typename Groups::Sum;

  static __device__ __forceinline__ void add_slices(const Block<kVariant>& block, StageReader<kVariant>& reader,
                                                    const Tile& tile, Sum (&sums)[kVariant.width / 2]) {
    const int64_t group_size = block.params().b.group_size;
    if constexpr (kVariant.grouped && kVariant.kind == GemmKind::kInt4) {
      // With three loops for each of several widths, ptxas waits for every WGMMA as soon as it is issued.
      Groups::template add_groups<0>(block, reader, tile, sums);
    } else if (group_size == 32) {
      Groups::template add_groups<1>(block, reader, tile, sums);
    } else if (group_size == 64) {
      Groups::template add_groups<2>(block, reader, tile, sums);
    } else {
      Groups::template add_groups<kStepsPerSlice>(block, reader, tile, sums);
    }
  }
};

}  // namespace narrows::sm90
