// Low-bit weights × 16-bit activations. The weights are operand A, from registers: each thread widens its own fragment
// of the stage and multiplies in the group scales, so one float32 accumulator runs over all of K.
#pragma once

#include "cuda/registers.cuh"
#include "cuda/sm90/wgmma_f16.cuh"
#include "cuda/warp.cuh"
#include "kernels/gemm/cuda/widen.cuh"
#include "kernels/gemm/sm90/pipeline.cuh"

namespace narrows::gemm::sm90 {

/// Where a thread finds one of its two weight rows in a stage.
template <KernelConfig kConfig>
class StageRow {
 public:
  /// `groups` is the count of a row's groups in a K block.
  __device__ __forceinline__ StageRow(const Cta<kConfig>& cta, bool is_lower, int groups) {
    // With SwiGLU, a warp takes eight gate rows from the stage's first half, and their up rows from the second.
    const int eight_rows = cta.is_gated() ? cta.warp + (is_lower ? 8 : 0) : 2 * cta.warp + (is_lower ? 1 : 0);
    codes_ = eight_rows * 8 * kConfig.weight_row_bytes() + cta.lane * sizeof(uint4);
    const int half = eight_rows / 8 * (cta.layout().scale_bytes / 2);
    const int first_group = (eight_rows % 8 * 8 + cta.lane / 4) * groups;
    scales_ = half + first_group * kConfig.traits.group_scale_bytes;
    zero_points_ = half + kWarpgroupM * groups * kConfig.traits.group_scale_bytes + first_group;
  }

  template <int kWords>
  __device__ __forceinline__ void read_codes(const uint8_t* weights, uint32_t (&codes)[kWords]) const {
#pragma unroll
    for (int i = 0; i < kWords / 4; ++i) {
      const uint4 words = reinterpret_cast<const uint4*>(weights + codes_)[i * cuda::kWarpSize];
      codes[4 * i] = words.x, codes[4 * i + 1] = words.y, codes[4 * i + 2] = words.z, codes[4 * i + 3] = words.w;
    }
  }

  __device__ __forceinline__ RowGroups groups(const uint8_t* scales, int count, bool has_zero_points) const {
    return {scales + scales_, scales + zero_points_, count, has_zero_points};
  }

 private:
  int codes_;
  int scales_;
  int zero_points_;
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
    const StageRow<kConfig> rows[2] = {{cta, false, groups}, {cta, true, groups}};
    Widener<kType> wideners[2];
    cuda::RegisterOperand operands[2][2 * kBatch];
    int previous = 0;
    cuda::fence_operand(acc);
#pragma unroll 1
    for (int k_block = tile.k_begin; k_block < tile.k_end; ++k_block) {
      const int stage = pipeline.wait();
      uint32_t codes[2][Widener<kType>::kWords];
      RowGroups own[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        rows[row].read_codes(cta.weights(stage), codes[row]);
        own[row] = rows[row].groups(cta.scales(stage), groups, b.has_zero_points);
        wideners[row].start(own[row]);
      }
      const cuda::SharedDescriptor tokens = pipeline.b(stage).packed();
#pragma unroll
      for (int first = 0; first < kQuarters; first += kBatch) {
        cuda::RegisterOperand(&batch)[2 * kBatch] = operands[first / kBatch % 2];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          uint32_t pairs[2][4];
#pragma unroll
          for (int row = 0; row < 2; ++row) wideners[row].widen(own[row], first + i, codes[row], pairs[row]);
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
        if (first == 0 && k_block > tile.k_begin) pipeline.release(previous);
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
