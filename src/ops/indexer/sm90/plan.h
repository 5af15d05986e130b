// How a call is laid out on Hopper: the mode of the scoring kernel, the chunks of rows, and their scratch memory.
//
// A chunk takes two kernels. The first writes each row's scores, and the best of each octet of eight. The second picks
// the best octets from those, and then the best keys from the picked octets alone.
#pragma once

#include <cstdint>

#include "ops/indexer/params.h"

namespace narrows::sm90 {

inline constexpr int kOctet = 8;
/// The keys that a block of the scoring kernel handles at a time, one for each thread.
inline constexpr int kStepKeys = 128;
inline constexpr int64_t kScratchBytes = int64_t{384} << 20;

/// A block scores one row, or a team of one sequence's rows that share each key it loads. All but the last load codes
/// 16 bytes at a time, and MX scales 4 at a time.
enum class ScoreMode : uint8_t { kTeam, kRow, kUnalignedRow };

/// The rows of a team, times their heads.
inline constexpr int kTeamColumns = 256;

/// Where a row's arrays start in its scratch memory, in floats. The scores come first. All are whole octets.
struct ScratchRow {
  int64_t maxima = 0;   // The best of each octet of scores.
  int64_t ratings = 0;  // In a source: the best score of each candidate.
  int64_t end = 0;
};

struct IndexerLayout {
  ScoreMode mode = ScoreMode::kRow;
  bool reads_keys_once = false;
  int64_t chunk_rows = 0;
  ScratchRow scratch;
};

IndexerLayout lay_out_indexer(const IndexerParams& params);

/// What the kernels of one chunk receive.
struct IndexerChunk {
  /// A consumer's plan counts the keys of its candidates only, which the kernels number consecutively.
  IndexerParams params;
  IndexerLayout layout;
  /// A consumer's valid candidates, in rising order, as [rows, given_count]. Otherwise null.
  const int32_t* runs = nullptr;
  int run_shift = 0;   // log2 of candidate_size.
  int last_block = 0;  // Of the keys, as far as a page number can reach.

  int64_t first_row = 0;
  int rows = 0;
  float* scratch = nullptr;

  /// `row` counts from the chunk's first here.
  [[nodiscard]] NARROWS_INLINE float* scratch_of(int row) const { return scratch + row * layout.scratch.end; }
  [[nodiscard]] NARROWS_INLINE const int32_t* runs_of(int row) const {
    return runs == nullptr ? nullptr : runs + (first_row + row) * params.given_count;
  }

  /// The index in its sequence of a consumer's key number `key`, which lies in the candidate `run`.
  [[nodiscard]] NARROWS_INLINE int key_in_run(int run, int key) const {
    return run << run_shift | (key & ((1 << run_shift) - 1));
  }
};

}  // namespace narrows::sm90
