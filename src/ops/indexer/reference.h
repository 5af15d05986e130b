// The definition of indexer_topk, a row at a time.
#pragma once

#include "ops/indexer/params.h"

namespace narrows {

struct ReferenceRow {
  IndexerParams params;
  SortKey* ranks;  // [rows, topk + num_candidates], all kEmptySortKey.

  NARROWS_INLINE void operator()(int64_t row) const {
    SortKey* keys = ranks + row * (params.topk + params.num_candidates);
    SortKey* candidates = keys + params.topk;
    const RowView view = params.view(row);
    const int64_t size = params.candidate_size;
    for (int64_t candidate = 0; candidate * size < view.visible; ++candidate) {
      if (!is_searched(row, candidate)) continue;
      OrderedScore best = 0;
      for (int64_t key = candidate * size; key < smaller<int64_t>((candidate + 1) * size, view.visible); ++key) {
        const OrderedScore grade = ordered_score(params.score(row, params.keys.run(view.sequence, key)));
        insert(keys, params.topk, sort_key(grade, key));
        best = larger(best, grade);
      }
      insert(candidates, params.num_candidates, params.candidate_rank(view, candidate, best));
    }
    for (int64_t slot = 0; slot < params.topk; ++slot) params.write_key(row, slot, keys[slot]);
    for (int64_t slot = 0; slot < params.num_candidates; ++slot) params.write_candidate(row, slot, candidates[slot]);
  }

  [[nodiscard]] NARROWS_INLINE bool is_searched(int64_t row, int64_t candidate) const {
    for (int64_t entry = 0; entry < params.given_count; ++entry) {
      if (params.given_candidates[row * params.given_count + entry] == candidate) return true;
    }
    return params.given_count == 0;
  }

  /// Into a falling list, whose smallest entry drops out.
  NARROWS_INLINE static void insert(SortKey* list, int64_t length, SortKey rank) {
    int64_t slot = length;
    for (; slot > 0 && list[slot - 1] < rank; --slot) {
      if (slot < length) list[slot] = list[slot - 1];
    }
    if (slot < length) list[slot] = rank;
  }
};

}  // namespace narrows
