// What every indexer kernel receives, and the definition of a score.
//
// A candidate is an aligned block of `candidate_size` keys. In DeepSeek V4.1's two-level selection, a source call also
// selects the best candidates, and a consumer call scores only the keys of the candidates that it is given.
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
inline constexpr int64_t kMaxCandidateSize = 64;

/// The number of scale groups in one key or query head.
NARROWS_INLINE constexpr int64_t scale_groups(CodeType type) { return is_mx(type) ? kMxGroups : 1; }

/// All arrays but the keys, the indices and the chosen candidates are contiguous, with the row axes merged. E8M0 scales
/// have the type uint8.
struct IndexerParams {
  CodeType type = CodeType::kInt8;
  int64_t rows = 0;  // At least 1.
  int64_t heads = 0;

  const uint8_t* q = nullptr;
  const void* q_scale = nullptr;  // Null means 1.
  DType q_scale_dtype = DType::kFloat32;
  int64_t q_scale_stride = 0;  // From head to head: 0 if all share a scale.
  const void* weights = nullptr;
  DType weights_dtype = DType::kFloat32;
  IndexerKeys keys;
  RowLengths lengths;
  const RowView* plan = nullptr;  // If not null, it takes the place of `lengths`. Read both through `view`.

  /// A consumer call's [rows, given_count], or null.
  const int32_t* given_candidates = nullptr;
  int64_t given_count = 0;
  int64_t candidate_size = 0;
  const int32_t* index_offset = nullptr;  // May be null.

  int64_t topk = 0;
  int32_t* indices = nullptr;
  int64_t indices_stride = 0;
  float* scores = nullptr;     // If not null, each row is sorted by descending score.
  int64_t num_candidates = 0;  // Above 0 in a source call.
  int32_t* candidates = nullptr;
  int64_t candidates_stride = 0;
  bool batch_invariant = false;

  /// What the row sees, cut to the keys' capacity. A caller may pass any bytes as a plan.
  [[nodiscard]] NARROWS_INLINE RowView view(int64_t row) const {
    if (plan == nullptr) return lengths.view(static_cast<int>(row), keys);
    RowView planned = plan[row];
    if (planned.sequence < 0 || planned.sequence >= lengths.queries.sequences) return {};
    planned.visible = clamped(planned.visible, 0, lengths.capacity_of(planned.sequence, keys));
    return planned;
  }

  [[nodiscard]] NARROWS_INLINE const uint8_t* query(int64_t row, int64_t head) const {
    return q + (row * heads + head) * keys.key_bytes;
  }

  [[nodiscard]] NARROWS_INLINE float query_scale(int64_t row, int64_t head, int64_t group) const {
    return q_scale == nullptr ? 1 : load_scale(q_scale, q_scale_dtype, (row * heads + head) * q_scale_stride + group);
  }

  [[nodiscard]] NARROWS_INLINE float weight(int64_t row, int64_t head) const {
    return load_float(weights, weights_dtype, row * heads + head);
  }

  /// Σ_h weights[h] · max(0, q[h] · k) for the first key of a run, rounded once. A NaN passes through the max.
  [[nodiscard]] NARROWS_INLINE float score(int64_t row, const KeyRun& key) const {
    const int64_t group_size = kHeadSize / scale_groups(type);
    double score_sum = 0;
    for (int64_t head = 0; head < heads; ++head) {
      double dot = 0;
      for (int64_t group = 0; group < scale_groups(type); ++group) {
        double sum = 0;
        for (int64_t d = group * group_size; d < (group + 1) * group_size; ++d) {
          sum += decode(type, load_code(type, query(row, head), d)) * decode(type, load_code(type, key.codes, d));
        }
        dot += sum * query_scale(row, head, group) * load_scale(keys.scale, keys.scale_dtype, key.scale_index + group);
      }
      score_sum += weight(row, head) * larger(dot, 0.0);
    }
    return static_cast<float>(score_sum);
  }

  /// A candidate's sort key, given the best score among its visible keys. The newest candidate always wins.
  [[nodiscard]] NARROWS_INLINE SortKey candidate_sort_key(const RowView& row_view, int64_t candidate,
                                                          OrderedScore best) const {
    return sort_key((candidate + 1) * candidate_size >= row_view.visible ? kMaxOrderedScore : best, candidate);
  }

  /// For these two, kEmptySortKey writes the padding: -1, and a score of -inf.
  NARROWS_INLINE void write_key(int64_t row, int64_t out_index, SortKey key) const {
    const int64_t offset = index_offset == nullptr || key == kEmptySortKey ? 0 : index_offset[row];
    indices[row * indices_stride + out_index] = static_cast<int32_t>(index_of_sort_key(key) + offset);
    if (scores != nullptr) scores[row * topk + out_index] = score_of_sort_key(key);
  }

  NARROWS_INLINE void write_candidate(int64_t row, int64_t out_index, SortKey key) const {
    candidates[row * candidates_stride + out_index] = index_of_sort_key(key);
  }
};

/// What the kernels of prepare_indices receive. All arrays are contiguous.
struct PrepareIndicesParams {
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

  /// The number of tokens up to and including the row's own.
  [[nodiscard]] NARROWS_INLINE int64_t tokens(int64_t row) const {
    return keys_up_to(
        positions_dtype == DType::kInt64 ? static_cast<const int64_t*>(positions)[row] : *position_words(row), 1);
  }

  [[nodiscard]] NARROWS_INLINE bool is_visible(int32_t key, int64_t tokens) const {
    return key >= 0 && (key + int64_t{1}) * compress_ratio <= tokens;
  }
};

}  // namespace narrows
