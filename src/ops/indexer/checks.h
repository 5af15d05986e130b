// The validation of the indexer's arguments. Each function throws std::invalid_argument for a bad one.
#pragma once

#include "core/sequence_check.h"
#include "narrows/indexer.h"
#include "narrows/quantize.h"

namespace narrows {

/// Returns the format of the codes.
CodeType check_indexer_topk(const IndexerArguments& arguments, const IndexerResult& out);
void check_indexer_plan(const Tensor& q, const IndexerLengths& lengths, const Tensor& storage);
void check_prepare_indices(const Tensor& indices, const Tensor& positions, const Tensor& out, int64_t compress_ratio);

/// B, for checked arguments.
inline int64_t count_sequences(const Tensor& q, const IndexerLengths& lengths) {
  return count_sequences(q, lengths.cu_seqlens_q);
}

}  // namespace narrows
