// How the absorption kernels write the two parts of a query.
#pragma once

#include "kernels/norm_rope_store/cuda/fragment.cuh"
#include "ops/mla_preprocess/gemm_f16.h"

namespace narrows::cuda {

/// Stores eight results from element `index` of gemm.out on. `reciprocal` is that of the head's scale, if it has one.
template <DType kType>
__device__ __forceinline__ void store_absorbed(const GemmF16Params& gemm, Vec8 values, int64_t index,
                                               float reciprocal) {
  auto* out = static_cast<uint8_t*>(gemm.out);
  if (gemm.out_scales == nullptr) return values.store<kType>(out + 2 * index);
  values.round_to<kType>();
  values.update([&](float value, int) { return value * reciprocal; });
  values.round_to<DType::kFloat16>();
  store_words(out + index, encode_vector<CodeType::kInt8, false>(values.at));
}

/// Rotates eight pairs of a head's q_rope, from `pair` on. The tables' dtype is a template argument, so that no branch
/// separates the loads.
template <DType kType, DType kTables>
__device__ __forceinline__ void rotate_query(const NormRopeStoreParams& params, int token, int head, int pair) {
  Rope rope = params.rope;
  rope.cos.dtype = kTables;
  const int half = static_cast<int>(params.columns) / 2;
  const Floats row = {params.row(token, head).data, kType};
  const bool is_neox = rope.style == RopeStyle::kNeox;
  const Vec8 low = Vec8::load<kType>(row.from(is_neox ? pair : 2 * pair).data);
  const Vec8 high = Vec8::load<kType>(row.from(is_neox ? half + pair : 2 * pair + kVector).data);
  const int64_t entry = token * rope.stride + pair;
  const CosSin cos_sin[2] = {{rope, entry}, {rope, entry + rope.second_offset}};
  const auto element = [&](int which, int i) {
    const int column = 2 * i + which;
    return is_neox ? (which == 0 ? low : high).at[i] : (column < kVector ? low : high).at[column % kVector];
  };
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    Vec8 rotated;
    rotated.update(
        [&](float, int i) { return cos_sin[which].rotate(i, element(which, i), element(1 - which, i), which == 1); });
    rotated.store<kType>(params.format.floats.at({token, head}) + (which * half + pair) * 2);
  }
}

}  // namespace narrows::cuda
