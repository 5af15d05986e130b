// Low-bit weights × 16-bit activations. The weights are operand A, from registers: each thread widens its own fragment
// of the stage and multiplies in the group scales, so one float32 accumulator runs over all of K.
#pragma once

#include "cuda/mma_sync.cuh"
#include "cuda/registers.cuh"
#include "cuda/sm90/wgmma_f16.cuh"
#include "cuda/warp.cuh"
#include "kernels/gemm/cuda/widen.cuh"
#include "kernels/gemm/sm90/pipeline.cuh"

namespace narrows::gemm::sm90 {

/// Where a thread finds its two weight rows in a stage. The second is 8 rows after the first. With SwiGLU it is 64:
/// a warp takes eight gate rows from the stage's first half, and their up rows from the second.
template <KernelConfig kConfig>
class StageRows {
 public:
  __device__ __forceinline__ StageRows(const Cta<kConfig>& cta, const GroupShape& shape) {
    constexpr int kScaleBytes = kConfig.traits.group_scale_bytes;
    const bool gated = cta.is_gated();
    const int first_row = (gated ? 8 : 16) * cta.warp;
    codes_ = first_row * kConfig.weight_row_bytes() + cta.lane * sizeof(uint4);
    next_codes_ = (gated ? kWarpgroupM : 8) * kConfig.weight_row_bytes();
    const int half_bytes = cta.layout().scale_bytes / 2;
    const int half = first_row / kWarpgroupM * half_bytes;
    const int group = (first_row % kWarpgroupM + shape.row) * shape.count;
    scales_ = half + (group & -4) * kScaleBytes;
    next_scales_ = gated ? half_bytes : 8 * shape.count * kScaleBytes;
    // Without zero points, the bytes that are read in their place are ignored.
    zero_points_ = half + (shape.has_zero_points ? kWarpgroupM * shape.count * kScaleBytes : 0) + (group & -4);
    next_zero_points_ = gated ? half_bytes : 8 * shape.count;
  }

  template <int kWords>
  __device__ __forceinline__ void read_codes(const uint8_t* weights, int row, uint32_t (&codes)[kWords]) const {
#pragma unroll
    for (int i = 0; i < kWords / 4; ++i) {
      const uint4 words = reinterpret_cast<const uint4*>(weights + row * next_codes_ + codes_)[i * cuda::kWarpSize];
      codes[4 * i] = words.x, codes[4 * i + 1] = words.y, codes[4 * i + 2] = words.z, codes[4 * i + 3] = words.w;
    }
  }

  __device__ __forceinline__ RowGroups groups(const uint8_t* scales, int row) const {
    return {scales + row * next_scales_ + scales_, scales + row * next_zero_points_ + zero_points_};
  }

 private:
  int codes_;
  int scales_;
  int zero_points_;
  int next_codes_;
  int next_scales_;
  int next_zero_points_;
};

/// Makes a thread's A fragments of each K block.
template <KernelConfig kConfig, class Widener>
class WeightFragments {
 public:
  __device__ __forceinline__ explicit WeightFragments(const Cta<kConfig>& cta) : WeightFragments(cta, shape_of(cta)) {}

  __device__ __forceinline__ void read(int stage) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      rows_.read_codes(cta_.weights(stage), row, codes_[row]);
      wideners_[row].start(rows_.groups(cta_.scales(stage), row));
    }
  }

  /// Writes the operands of that quarter's two MMAs.
  __device__ __forceinline__ void widen(int quarter, cuda::RegisterOperand* operands) const {
    uint32_t pairs[2][4];
#pragma unroll
    for (int row = 0; row < 2; ++row) wideners_[row].widen(quarter, codes_[row], pairs[row]);
    operands[0] = {{pairs[0][0], pairs[1][0], pairs[0][1], pairs[1][1]}};
    operands[1] = {{pairs[0][2], pairs[1][2], pairs[0][3], pairs[1][3]}};
  }

 private:
  __device__ __forceinline__ WeightFragments(const Cta<kConfig>& cta, const GroupShape& shape)
      : cta_(cta), rows_(cta, shape), wideners_{Widener(shape), Widener(shape)} {}

  static __device__ __forceinline__ GroupShape shape_of(const Cta<kConfig>& cta) {
    const PackedMatrix& b = cta.params().b;
    const int group_size = static_cast<int>(b.group_size);
    return {group_size == 0 ? 0 : kBlockK >> min(__ffs(group_size) - 1, 7), b.has_zero_points, cta.lane / 4};
  }

  const Cta<kConfig>& cta_;
  StageRows<kConfig> rows_;
  Widener wideners_[2];
  uint32_t codes_[2][Widener::kWords];
};

template <KernelConfig kConfig, template <DType> class Widener>
struct WeightOnlyMainloop {
  using Accum = float;

  static __device__ __forceinline__ void run_k_loop(const Cta<kConfig>& cta, PipelineConsumer<kConfig>& pipeline,
                                                    const Tile& tile, float (&acc)[kConfig.block_n / 2]) {
    if (cta.params().a_dtype == DType::kBFloat16) {
      run<DType::kBFloat16>(cta, pipeline, tile, acc);
    } else {
      run<DType::kFloat16>(cta, pipeline, tile, acc);
    }
  }

 private:
  /// The quarters of a K block in one WGMMA group. Each group is widened while the one before it runs.
  static constexpr int kBatch = kConfig.grouped ? 1 : 2;

  template <DType kType>
  static __device__ __forceinline__ void run(const Cta<kConfig>& cta, PipelineConsumer<kConfig>& pipeline,
                                             const Tile& tile, float (&acc)[kConfig.block_n / 2]) {
    if constexpr (kConfig.block_n > 16) {
      run_wgmma<kType>(cta, pipeline, tile, acc);
    } else if (cta.token_end(tile) - tile.token > 8) {
      run_mma_sync<kType, 2>(cta, pipeline, tile, acc);
    } else {
      run_mma_sync<kType, 1>(cta, pipeline, tile, acc);
    }
  }

  /// A WGMMA with A in registers takes about 16 issue slots however small its N, which is more than mma.sync and
  /// ldmatrix take for kFragments times eight tokens. The results have the same bits.
  template <DType kType, int kFragments>
  static __device__ __forceinline__ void run_mma_sync(const Cta<kConfig>& cta, PipelineConsumer<kConfig>& pipeline,
                                                      const Tile& tile, float (&acc)[kConfig.block_n / 2]) {
    WeightFragments<kConfig, Widener<kType>> weights(cta);
    // This lane's row of ldmatrix in TMA's swizzle, for the even and the odd quarters.
    int even = cta.lane % 8 * cuda::kSwizzleBytes + (cta.lane / 8 ^ cta.lane % 8) * 16;
    int odd = even ^ 64;
    cuda::make_opaque(even), cuda::make_opaque(odd);
#pragma unroll 1
    for (int k_block = tile.k_begin; k_block < tile.k_end; ++k_block) {
      const int stage = pipeline.wait();
      weights.read(stage);
#pragma unroll
      for (int quarter = 0; quarter < kQuarters; ++quarter) {
        const uint32_t box = cuda::shared_address(cta.tokens(stage)) + quarter / 2 * cta.token_box_bytes();
        uint32_t tokens[kFragments][4];
#pragma unroll
        for (int i = 0; i < kFragments; ++i) {
          cuda::ldmatrix_x4(tokens[i], box + i * 8 * cuda::kSwizzleBytes + (quarter % 2 == 0 ? even : odd));
        }
        cuda::RegisterOperand operands[2];
        weights.widen(quarter, operands);
#pragma unroll
        for (int step = 0; step < 2; ++step) {
#pragma unroll
          for (int i = 0; i < kFragments; ++i) {
            cuda::mma_m16n8k16<kType>(acc + 4 * i, operands[step].words, tokens[i] + 2 * step);
          }
        }
      }
      pipeline.release(stage);
    }
  }

  template <DType kType>
  static __device__ __forceinline__ void run_wgmma(const Cta<kConfig>& cta, PipelineConsumer<kConfig>& pipeline,
                                                   const Tile& tile, float (&acc)[kConfig.block_n / 2]) {
    const WeightFragments<kConfig, Widener<kType>> unread(cta);
    cuda::RegisterOperand operands[2][2 * kBatch];
    int previous = -1;
    cuda::fence_operand(acc);
#pragma unroll 1
    for (int k_block = tile.k_begin; k_block < tile.k_end; ++k_block) {
      const int stage = pipeline.wait();
      auto weights = unread;  // So that nothing of one K block stays in registers for the next.
      weights.read(stage);
      const cuda::SharedDescriptor tokens = pipeline.b(stage).packed();
#pragma unroll
      for (int first = 0; first < kQuarters; first += kBatch) {
        cuda::RegisterOperand(&batch)[2 * kBatch] = operands[first / kBatch % 2];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) weights.widen(first + i, batch + 2 * i);
#pragma unroll
        for (cuda::RegisterOperand& operand : batch) cuda::fence_operand(operand.words);
        cuda::wgmma_fence();
#pragma unroll
        for (int i = 0; i < 2 * kBatch; ++i) {
          cuda::wgmma_f16<kType>(acc, batch[i], tokens.after(first / 2 * cta.token_box_bytes()), first % 2 * 2 + i);
        }
        cuda::wgmma_commit();
        cuda::wgmma_wait<1>();
        // ptxas serializes two WGMMA groups that lie in one basic block, so each but the last ends in this branch.
        // It is taken only after the first, since a stage's index is below 256, but the compiler cannot know that.
        if (first + kBatch < kQuarters && first == previous >> 8) pipeline.release(previous);
      }
      previous = stage;
    }
    cuda::wgmma_wait<0>();
    cuda::fence_operand(acc);
    pipeline.release(previous);
  }
};

template <KernelConfig kConfig>
requires(kConfig.format == WeightFormat::kInt4F16) struct Mainloop<kConfig> : WeightOnlyMainloop<kConfig, Int4Widener> {
};

template <KernelConfig kConfig>
requires(kConfig.format == WeightFormat::kInt8F16) struct Mainloop<kConfig> : WeightOnlyMainloop<kConfig, Int8Widener> {
};

template <KernelConfig kConfig>
requires(kConfig.format == WeightFormat::kFp8F16) struct Mainloop<kConfig> : WeightOnlyMainloop<kConfig, Fp8Widener> {
};

template <KernelConfig kConfig>
requires(kConfig.format == WeightFormat::kNvFp4) struct Mainloop<kConfig> : WeightOnlyMainloop<kConfig, NvFp4Widener> {
};

template <KernelConfig kConfig>
requires(kConfig.format == WeightFormat::kMxFp4) struct Mainloop<kConfig> : WeightOnlyMainloop<kConfig, MxFp4Widener> {
};

}  // namespace narrows::gemm::sm90
