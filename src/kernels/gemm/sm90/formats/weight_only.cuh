// Low-bit weights × 16-bit activations. The weights are operand A, from registers: each thread widens its own fragment
// of the stage and multiplies in the group scales, so one float32 accumulator runs over all of K.
#pragma once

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
  static constexpr int kBatch = kConfig.grouped || (kConfig.fits_two_ctas() && kConfig.block_n > 32) ? 1 : 2;

  template <DType kType>
  static __device__ __forceinline__ void run(const Cta<kConfig>& cta, PipelineConsumer<kConfig>& pipeline,
                                             const Tile& tile, float (&acc)[kConfig.block_n / 2]) {
    const PackedMatrix& b = cta.params().b;
    const int group_size = static_cast<int>(b.group_size);
    const int groups = group_size == 0 ? 0 : kBlockK >> min(__ffs(group_size) - 1, 7);
    const int zero = cta.layout().scale_bytes & 15;  // Unknown to the compiler.
    const GroupShape shape = {groups, b.has_zero_points, cta.lane / 4};
    const StageRows<kConfig> rows(cta, shape);
    Widener<kType> wideners[2] = {Widener<kType>(shape), Widener<kType>(shape)};
    cuda::RegisterOperand operands[2][2 * kBatch];
    int previous = 0;
    int release_after = -1;
    cuda::fence_operand(acc);
#pragma unroll 1
    for (int k_block = tile.k_begin; k_block < tile.k_end; ++k_block) {
      const int stage = pipeline.wait();
      uint32_t codes[2][Widener<kType>::kWords];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        rows.read_codes(cta.weights(stage), row, codes[row]);
        wideners[row].start(rows.groups(cta.scales(stage), row));
      }
      const cuda::SharedDescriptor tokens = pipeline.b(stage).packed();
#pragma unroll
      for (int first = 0; first < kQuarters; first += kBatch) {
        cuda::RegisterOperand(&batch)[2 * kBatch] = operands[first / kBatch % 2];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          uint32_t pairs[2][4];
#pragma unroll
          for (int row = 0; row < 2; ++row) wideners[row].widen(first + i, codes[row], pairs[row]);
          batch[2 * i] = {{pairs[0][0], pairs[1][0], pairs[0][1], pairs[1][1]}};
          batch[2 * i + 1] = {{pairs[0][2], pairs[1][2], pairs[0][3], pairs[1][3]}};
        }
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
        if (first + kBatch < kQuarters && first == release_after) pipeline.release(previous);
      }
      previous = stage;
      release_after = zero;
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
