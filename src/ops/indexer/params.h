// What every indexer kernel receives, and the definition of a score.
#pragma once

#include <cstdint>

#include "formats/ranking.h"
#include "formats/scales.h"
#include "ops/indexer/addressing.h"

namespace narrows {

inline constexpr int64_t kHeadSize = 128;
inline constexpr int64_t kMxGroups = kHeadSize / kMxBlock;
inline constexpr int64_t kMaxHeads = 64;
inline constexpr int64_t kMaxTopK = 8192;
inline constexpr int64_t kMaxCandidates = 2048;
inline constexpr int64_t kMaxCandidate = 64;

/// The scales of one key or query head.
NARROWS_INLINE constexpr int64_t scale_groups(CodeType type) { return is_mx(type) ? kMxGroups : 1; }

/// All arrays but the keys' are contiguous, with the row axes merged. E8M0 scales have the type uint8.
struct IndexerParams {
  CodeType type = CodeType::kInt8;
  int64_t rows = 0;  // At least 1.
  int64_t heads = 0;
  int64_t sequences = 0;

  const uint8_t* q = nullptr;
  const void* q_scale = nullptr;
  DType q_scale_dtype = DType::kFloat32;
  int64_t q_scale_stride = 0;  // From head to head: 0 if all share a scale.
  const void* weights = nullptr;
  DType weights_dtype = DType::kFloat32;
  IndexerKeys keys;
  const RowView* plan = nullptr;  // Read it through `view`.

  /// A consumer's [rows, given_count], or null.
  const int32_t* given_candidates = nullptr;
  int64_t given_count = 0;
  int64_t candidate_size = 0;
  const int32_t* index_offset = nullptr;  // May be null.

  int64_t topk = 0;
  int32_t* indices = nullptr;
  float* scores = nullptr;     // If not null, rows are written in rank order.
  int64_t num_candidates = 0;  // Above 0 in a source.
  int32_t* candidates = nullptr;

  /// Within the keys' bounds, whatever the plan holds.
  [[nodiscard]] NARROWS_INLINE RowView view(int64_t row) const {
    RowView planned = plan[row];
    if (planned.sequence < 0 || planned.sequence >= sequences) return {};
    planned.visible = static_cast<int32_t>(clamped<int64_t>(planned.visible, 0, keys.capacity(planned.sequence)));
    return planned;
  }

  [[nodiscard]] NARROWS_INLINE const uint8_t* query(int64_t row, int64_t head) const {
    return q + (row * heads + head) * keys.key_bytes;
  }

  [[nodiscard]] NARROWS_INLINE float query_scale(int64_t row, int64_t head, int64_t group) const {
    return load_scale(q_scale, q_scale_dtype, (row * heads + head) * q_scale_stride + group);
  }

  [[nodiscard]] NARROWS_INLINE float weight(int64_t row, int64_t head) const {
    return load_float(weights, weights_dtype, row * heads + head);
  }

  /// Σ_h weights[h] · max(0, q[h] · k) for the first key of a run, rounded once. A NaN passes through the max.
  [[nodiscard]] NARROWS_INLINE float score(int64_t row, const KeyRun& key) const {
    const int64_t group_size = kHeadSize / scale_groups(type);
    double total = 0;
    for (int64_t head = 0; head < heads; ++head) {
      double dot = 0;
      for (int64_t group = 0; group < scale_groups(type); ++group) {
        double sum = 0;
        for (int64_t d = group * group_size; d < (group + 1) * group_size; ++d) {
          sum += decode(type, load_code(type, query(row, head), d)) * decode(type, load_code(type, key.codes, d));
        }
        dot += sum * query_scale(row, head, group) * load_scale(keys.scale, keys.scale_dtype, key.scale_index + group);
      }
      total += weight(row, head) * larger(dot, 0.0);
    }
    return static_cast<float>(total);
  }

  /// The rank of a candidate, given the best grade among its visible keys.
  [[nodiscard]] NARROWS_INLINE SortKey candidate_rank(const RowView& seen, int64_t candidate, OrderedScore best) const {
    return sort_key((candidate + 1) * candidate_size >= seen.visible ? kMaxOrderedScore : best, candidate);
  }

  /// These two take kEmptySortKey for an empty slot.
  NARROWS_INLINE void write_key(int64_t row, int64_t slot, SortKey rank) const {
    const int64_t offset = index_offset == nullptr || rank == kEmptySortKey ? 0 : index_offset[row];
    indices[row * topk + slot] = static_cast<int32_t>(index_of_sort_key(rank) + offset);
    if (scores != nullptr) scores[row * topk + slot] = score_of_sort_key(rank);
  }

  NARROWS_INLINE void write_candidate(int64_t row, int64_t slot, SortKey rank) const {
    candidates[row * num_candidates + slot] = index_of_sort_key(rank);
  }
};

/// What the kernels of prepare_indices receive. All arrays are contiguous.
struct PrepareParams {
  int64_t rows = 0;
  int64_t width = 0;
  const int32_t* indices = nullptr;
  const void* positions = nullptr;
  DType positions_dtype = DType::kInt32;
  int64_t compress_ratio = 1;
  int32_t* out = nullptr;

  [[nodiscard]] NARROWS_INLINE const int32_t* position_words(int64_t row) const {
    return static_cast<const int32_t*>(positions) + (positions_dtype == DType::kInt64 ? 2 * row : row);
  }

  /// The tokens up to the row's own.
  [[nodiscard]] NARROWS_INLINE int64_t tokens(int64_t row) const {
    return keys_up_to(
        positions_dtype == DType::kInt64 ? static_cast<const int64_t*>(positions)[row] : *position_words(row), 1);
  }

  [[nodiscard]] NARROWS_INLINE bool is_visible(int32_t key, int64_t tokens) const {
    return key >= 0 && (key + int64_t{1}) * compress_ratio <= tokens;
  }
};

}  // namespace narrows
