// The validation of the indexer's arguments. Each function throws std::invalid_argument for a bad one.
#pragma once

#include "core/sequence_check.h"
#include "narrows/indexer.h"
#include "narrows/quantize.h"

namespace narrows {

/// Returns the format of the codes.
CodeType check_indexer_topk(const IndexerArguments& arguments, const IndexerResult& out);
void check_indexer_plan(const Tensor& q, const IndexerLengths& lengths, const Tensor& storage);
void check_indexer_scratch(int64_t rows, int64_t keys);
void check_prepare_indices(const Tensor& indices, const Tensor& positions, const Tensor& out, int64_t compress_ratio);

inline bool has_q_scale(const IndexerArguments& arguments) {
  return arguments.q_scale.data != nullptr || arguments.q_scale.rank() > 0;
}

/// B, for checked arguments.
inline int64_t count_sequences(const Tensor& q, const IndexerLengths& lengths) {
  return count_sequences(q, lengths.cu_seqlens_q);
}

}  // namespace narrows
