// The definition of indexer_topk, for the host and the GPU. Call i computes row i.
#pragma once

#include "ops/indexer/params.h"

namespace narrows {

struct IndexerReference {
  IndexerParams params;
  SortKey* sort_keys;  // [rows, topk + num_candidates], all kEmptySortKey.

  NARROWS_INLINE void operator()(int64_t row) const {
    SortKey* keys = sort_keys + row * (params.topk + params.num_candidates);
    SortKey* candidates = keys + params.topk;
    const RowView view = params.view(row);
    const int64_t size = params.candidate_size;
    for (int64_t candidate = 0; candidate * size < view.visible; ++candidate) {
      if (!is_searched(row, candidate)) continue;
      OrderedScore best = 0;
      for (int64_t key = candidate * size; key < smaller<int64_t>((candidate + 1) * size, view.visible); ++key) {
        const OrderedScore score = ordered_score(params.score(row, params.keys.run(view.sequence, key)));
        insert(keys, params.topk, sort_key(score, key));
        best = larger(best, score);
      }
      insert(candidates, params.num_candidates, params.candidate_sort_key(view, candidate, best));
    }
    for (int64_t i = 0; i < params.topk; ++i) params.write_key(row, i, keys[i]);
    for (int64_t i = 0; i < params.num_candidates; ++i) params.write_candidate(row, i, candidates[i]);
  }

  [[nodiscard]] NARROWS_INLINE bool is_searched(int64_t row, int64_t candidate) const {
    for (int64_t i = 0; i < params.given_count; ++i) {
      if (params.given_candidates[row * params.given_count + i] == candidate) return true;
    }
    return params.given_count == 0;
  }

  /// Inserts into a list in descending order, whose smallest element drops out.
  NARROWS_INLINE static void insert(SortKey* list, int64_t length, SortKey key) {
    int64_t i = length;
    for (; i > 0 && list[i - 1] < key; --i) {
      if (i < length) list[i] = list[i - 1];
    }
    if (i < length) list[i] = key;
  }
};

}  // namespace narrows
