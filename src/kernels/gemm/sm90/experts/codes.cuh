// The end of a gated tile with block scales. Its SwiGLU is one whole block of the next product's input for each token,
// so it is quantized here, with the bits that a kernel of its own would give.
#pragma once

#include "cuda/convert.cuh"
#include "cuda/encode.cuh"
#include "cuda/math.cuh"
#include "cuda/warp.cuh"
#include "kernels/gemm/sm90/block.cuh"

namespace narrows::sm90 {

/// A lane has two of each eight columns of a token's block, and stores 32 consecutive ones.
template <DType kType, Variant kVariant>
__device__ __forceinline__ void store_token_codes(const Block<kVariant>& block, const Tile& tile, const float* sums,
                                                  int line) {
  const GroupedWork& work = block.arguments.experts.work;
  const auto rounded = [&](int i) { return cuda::unpack_pair<kType>(cuda::pack_pair<kType>(sums[i], sums[i + 1])); };
  float values[cuda::kQuadLanes][cuda::kVector];
  uint32_t largest = 0;
#pragma unroll
  for (int piece = 0; piece < cuda::kQuadLanes; ++piece) {
#pragma unroll
    for (int i = 0; i < cuda::kVector; i += 2) {
      const int index = 2 * (piece * cuda::kVector + i);
      const float2 gates = rounded(index);
      const float2 ups = rounded(kVariant.width / 4 + index);
      values[piece][i] = cuda::swiglu(gates.x, ups.x, work.swiglu_limit);
      values[piece][i + 1] = cuda::swiglu(gates.y, ups.y, work.swiglu_limit);
    }
    largest = max(largest, cuda::amax(values[piece]));
  }

  const cuda::DynamicEncoder encoder(CodeType::kFp8, cuda::max_in_lanes<cuda::kQuadLanes>(largest));
  uint64_t pieces[cuda::kQuadLanes];
#pragma unroll
  for (int piece = 0; piece < cuda::kQuadLanes; ++piece) pieces[piece] = encoder.encode(CodeType::kFp8, values[piece]);
  cuda::transpose_in_quad(pieces, block.lane);
  if (line >= tile.tokens) return;

  const int64_t token = tile.token + line;
  auto* codes = static_cast<uint8_t*>(block.params().out) + ((token * block.params().n + tile.row) >> 1);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto join = [&](int first, uint32_t selector) {
      return __byte_perm(pieces[first] >> 32 * half, pieces[first + 1] >> 32 * half, selector);
    };
    reinterpret_cast<uint4*>(codes)[block.lane % cuda::kQuadLanes * 2 + half] = {join(0, 0x5410), join(2, 0x5410),
                                                                                 join(0, 0x7632), join(2, 0x7632)};
  }
  if (block.lane % cuda::kQuadLanes == 0) {
    work.block_scales[token + tile.row / kVariant.width * work.block_scale_stride] = encoder.scale;
  }
}

template <Variant kVariant, class Sum>
__device__ __forceinline__ void store_codes(const Block<kVariant>& block, const Tile& tile, const Sum* sums) {
  if constexpr (kVariant.grouped) {
    static_assert(kVariant.width == 2 * kScaleBlock);
    if (block.warp * 16 >= tile.tokens) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int line = block.own_left() + 8 * half;
      block.params().out_dtype == DType::kBFloat16
          ? store_token_codes<DType::kBFloat16>(block, tile, sums + 2 * half, line)
          : store_token_codes<DType::kFloat16>(block, tile, sums + 2 * half, line);
    }
  }
}

}  // namespace narrows::sm90
