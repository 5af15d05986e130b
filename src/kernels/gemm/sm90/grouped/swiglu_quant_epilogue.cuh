// The epilogue that fuses SwiGLU with FP8 block quantization. A tile of 256 channels gives each token 128 activations,
// exactly one scale group of the down projection's input. The bits are those that a separate kernel would give.
#pragma once

#include "cuda/convert.cuh"
#include "cuda/encode.cuh"
#include "cuda/math.cuh"
#include "cuda/warp.cuh"
#include "kernels/gemm/sm90/cta.cuh"

namespace narrows::gemm::sm90 {

/// A lane starts with two of every eight columns of the token in accumulator row `row`. After a transpose within its
/// quad, it stores 32 consecutive ones.
template <DType kType, KernelConfig kConfig>
__device__ __forceinline__ void store_token_codes(const Cta<kConfig>& cta, const Tile& tile, const float* acc,
                                                  int row) {
  const GroupedWork& work = cta.arguments.grouped.work;
  const auto rounded = [&](int i) { return cuda::unpack_pair<kType>(cuda::pack_pair<kType>(acc[i], acc[i + 1])); };
  float values[cuda::kQuadLanes][cuda::kVector];
  uint32_t amax = 0;
#pragma unroll
  for (int vector = 0; vector < cuda::kQuadLanes; ++vector) {
#pragma unroll
    for (int i = 0; i < cuda::kVector; i += 2) {
      const int index = 2 * (vector * cuda::kVector + i);
      const float2 gates = rounded(index);
      const float2 ups = rounded(kConfig.block_n / 4 + index);
      values[vector][i] = cuda::swiglu(gates.x, ups.x, work.swiglu_limit);
      values[vector][i + 1] = cuda::swiglu(gates.y, ups.y, work.swiglu_limit);
    }
    amax = max(amax, cuda::amax(values[vector]));
  }

  const cuda::DynamicEncoder encoder(CodeType::kFp8, cuda::max_in_lanes<cuda::kQuadLanes>(amax));
  uint64_t vectors[cuda::kQuadLanes];
#pragma unroll
  for (int vector = 0; vector < cuda::kQuadLanes; ++vector)
    vectors[vector] = encoder.encode(CodeType::kFp8, values[vector]);
  cuda::transpose_in_quad(vectors, cta.lane);
  if (row >= tile.tokens) return;

  const int64_t token = tile.token + row;
  auto* codes = static_cast<uint8_t*>(cta.params().out) + ((token * cta.params().n + tile.channel) >> 1);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto join = [&](int first, uint32_t selector) {
      return __byte_perm(vectors[first] >> 32 * half, vectors[first + 1] >> 32 * half, selector);
    };
    reinterpret_cast<uint4*>(codes)[cta.lane % cuda::kQuadLanes * 2 + half] = {join(0, 0x5410), join(2, 0x5410),
                                                                               join(0, 0x7632), join(2, 0x7632)};
  }
  if (cta.lane % cuda::kQuadLanes == 0) {
    work.block_scales[token + tile.channel / kConfig.block_n * work.block_scale_stride] = encoder.scale;
  }
}

template <KernelConfig kConfig, class Accum>
__device__ __forceinline__ void store_swiglu_codes(const Cta<kConfig>& cta, const Tile& tile, const Accum* acc) {
  if constexpr (kConfig.grouped) {
    static_assert(kConfig.block_n == 2 * kScaleBlock);
    if (cta.warp * 16 >= tile.tokens) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = cta.acc_row() + 8 * half;
      cta.params().out_dtype == DType::kBFloat16 ? store_token_codes<DType::kBFloat16>(cta, tile, acc + 2 * half, row)
                                                 : store_token_codes<DType::kFloat16>(cta, tile, acc + 2 * half, row);
    }
  }
}

}  // namespace narrows::gemm::sm90
