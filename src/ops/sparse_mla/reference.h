// The definition of sparse_mla, in double precision, for the host and the GPU.
#pragma once

#include <cmath>

#include "ops/sparse_mla/params.h"

namespace narrows {

/// Call i computes 64 dimensions of one head's output. An accumulator for all 512 would overflow a GPU thread's stack.
struct SparseMlaReference {
  static constexpr int kDims = 64;
  static constexpr int kPerHead = kMlaValueDims / kDims;

  /// An online softmax: `row_sum` and `acc` are relative to exp(row_max).
  struct Softmax {
    double row_max;
    double row_sum;
    double acc[kDims];
  };

  SparseMlaParams params;

  NARROWS_INLINE void operator()(int64_t slice) const {
    const int64_t query = slice / kPerHead;
    const int first_dim = static_cast<int>(slice % kPerHead) * kDims;
    const int64_t row = query / params.problem.heads;
    const auto head = static_cast<int>(query % params.problem.heads);
    const MlaRowView view = params.view(row);
    // The sink is the first logit. If it is -inf, the first token rescales its contribution to 0.
    Softmax softmax{params.sink(view, head), 1, {}};
    for (int cache = 0; cache < 2; ++cache) {
      const MlaSource& source = cache == 0 ? params.kv : params.compressed;
      const TokenRange visible = cache == 0 ? view.kv : view.compressed;
      for (int32_t list_index = 0; list_index < source.list_length(visible); ++list_index) {
        const int32_t token = source.token_at(row, visible, list_index);
        if (token >= 0) add(softmax, row, head, first_dim, source.encoding, source.address(view.sequence, token));
      }
    }
    for (int d = 0; d < kDims; ++d) {
      store_float(params.out, params.dtype, slice * kDims + d, static_cast<float>(softmax.acc[d] / softmax.row_sum));
    }
    if (first_dim == 0) params.lse[query] = static_cast<float>(softmax.row_max + log(softmax.row_sum));
  }

  NARROWS_INLINE void add(Softmax& softmax, int64_t row, int head, int first_dim, CacheEncoding encoding,
                          const TokenAddress& token) const {
    double logit = 0;
    for (int d = 0; d < params.problem.dims; ++d) {
      logit += load_float(params.query(row, head, d), params.dtype, 0) * element(encoding, token, d);
    }
    logit *= params.softmax_scale;
    const double row_max = larger(softmax.row_max, logit);
    const double rescale = exp(softmax.row_max - row_max);
    const double prob = exp(logit - row_max);
    softmax.row_max = row_max;
    softmax.row_sum = softmax.row_sum * rescale + prob;
    for (int d = 0; d < kDims; ++d) {
      softmax.acc[d] = softmax.acc[d] * rescale + prob * element(encoding, token, first_dim + d);
    }
  }

  [[nodiscard]] NARROWS_INLINE double element(CacheEncoding encoding, const TokenAddress& token, int dim) const {
    if (encoding == CacheEncoding::kPlain) return load_float(token.data, params.dtype, dim);
    return decode_bfloat16(decode_cache_value(cache_record(encoding), token.data, token.scales, dim));
  }
};

}  // namespace narrows
