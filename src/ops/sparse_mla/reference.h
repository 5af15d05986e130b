// The definition of sparse_mla, in double precision, for the host and the GPU.
#pragma once

#include <cmath>

#include "ops/sparse_mla/params.h"

namespace narrows {

/// Computes one slice of one head's output. A whole head's sums would be too much for a GPU thread's stack.
struct ReferenceSlice {
  static constexpr int kDims = 64;
  static constexpr int kPerHead = kMlaValueDims / kDims;

  /// Both sums are relative to exp(largest).
  struct Softmax {
    double largest;
    double total;
    double sums[kDims];
  };

  SparseMlaParams params;

  NARROWS_INLINE void operator()(int64_t slice) const {
    const int64_t query = slice / kPerHead;
    const int first_dim = static_cast<int>(slice % kPerHead) * kDims;
    const int64_t row = query / params.work.heads;
    const MlaRowView view = params.view(row);
    // A sink of -inf loses its weight with the first entry.
    Softmax softmax{params.sink(view, static_cast<int>(query % params.work.heads)), 1, {}};
    for (int cache = 0; cache < 2; ++cache) {
      const MlaSource& source = cache == 0 ? params.kv : params.compressed;
      const EntryRange visible = cache == 0 ? view.kv : view.compressed;
      for (int32_t term = 0; term < source.terms(visible); ++term) {
        const int32_t entry = source.entry(row, visible, term);
        if (entry >= 0) add(softmax, query, first_dim, source.encoding, source.address(view.sequence, entry));
      }
    }
    for (int d = 0; d < kDims; ++d) {
      store_float(params.out, params.dtype, slice * kDims + d, static_cast<float>(softmax.sums[d] / softmax.total));
    }
    if (first_dim == 0) params.lse[query] = static_cast<float>(softmax.largest + log(softmax.total));
  }

  NARROWS_INLINE void add(Softmax& softmax, int64_t query, int first_dim, CacheEncoding encoding,
                          const EntryAddress& entry) const {
    double logit = 0;
    for (int d = 0; d < params.work.dims; ++d) {
      logit += load_float(params.q, params.dtype, query * params.work.dims + d) * element(encoding, entry, d);
    }
    logit *= params.softmax_scale;
    const double largest = larger(softmax.largest, logit);
    const double decay = exp(softmax.largest - largest);
    const double weight = exp(logit - largest);
    softmax.largest = largest;
    softmax.total = softmax.total * decay + weight;
    for (int d = 0; d < kDims; ++d) {
      softmax.sums[d] = softmax.sums[d] * decay + weight * element(encoding, entry, first_dim + d);
    }
  }

  [[nodiscard]] NARROWS_INLINE double element(CacheEncoding encoding, const EntryAddress& entry, int dim) const {
    if (encoding == CacheEncoding::kPlain) return load_float(entry.data, params.dtype, dim);
    return decode_bfloat16(decode_cache_value(cache_record(encoding), entry.data, entry.scales, dim));
  }
};

}  // namespace narrows
