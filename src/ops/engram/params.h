// The parameters and kernels of the three Engram operators, and the arithmetic that the kernels share.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/sequences.h"
#include "cpu/dispatch.h"
#include "formats/scales.h"
#include "kernels/residual/view.h"
#include "runtime/device_call.h"

namespace narrows {

struct Ids {
  const void* data;
  bool is_int64;  // Otherwise int32.

  [[nodiscard]] NARROWS_INLINE int64_t operator[](int64_t index) const {
    return is_int64 ? static_cast<const int64_t*>(data)[index] : static_cast<const int32_t*>(data)[index];
  }
};

/// All tensors are contiguous. The arithmetic is unsigned and wraps, so no value in a tensor can cause a fault.
struct HashParams {
  static constexpr int kMaxNgram = 8;

  SequenceRows requests;
  Ids token_ids;
  Ids history;  // May be null.
  const int64_t* multipliers;
  const int32_t* bucket_sizes;
  int64_t pad_id;
  int layers;
  int max_ngram;  // N.
  int heads;
  int32_t* out;

  /// A token's id and those before it, newest first.
  struct Window {
    uint64_t ids[kMaxNgram];
  };

  [[nodiscard]] NARROWS_INLINE int columns() const { return (max_ngram - 1) * heads; }

  [[nodiscard]] NARROWS_INLINE Window window(int64_t token, int64_t request) const {
    const int64_t position = token - requests.first_row(request);
    Window window{};
    bool masked = false;
    for (int back = 0; back < kMaxNgram; ++back) {
      if (back >= max_ngram) break;
      int64_t id = -1;
      if (back <= position) {
        id = token_ids[token - back];
      } else if (history.data != nullptr) {
        id = history[(request + 1) * (max_ngram - 1) + position - back];
      }
      masked |= id < 0;
      window.ids[back] = masked ? pad_id : id;
    }
    return window;
  }

  /// The hash of the newest `length` ids.
  [[nodiscard]] NARROWS_INLINE uint64_t hash(const Window& window, int layer, int length) const {
    uint64_t bits = 0;
    for (int back = 0; back < kMaxNgram; ++back) {
      if (back < length) bits ^= window.ids[back] * static_cast<uint64_t>(multipliers[layer * max_ngram + back]);
    }
    return bits;
  }

  /// The first row that an int32 id cannot name.
  static constexpr uint32_t kNoRow = uint32_t{1} << 31;

  /// A size that is not positive counts as kNoRow, so that later buckets, whose offsets it spoils, get no rows either.
  [[nodiscard]] NARROWS_INLINE uint32_t bucket_size(int layer, int column) const {
    const int32_t size = bucket_sizes[layer * columns() + column];
    return size > 0 ? size : kNoRow;
  }

  /// The first row of a bucket of `size` rows that follows `rows_before` others, or kNoRow if it has none.
  [[nodiscard]] static NARROWS_INLINE uint32_t first_row(uint64_t rows_before, uint32_t size) {
    return size == kNoRow ? kNoRow : static_cast<uint32_t>(smaller<uint64_t>(rows_before, kNoRow));
  }

  [[nodiscard]] static NARROWS_INLINE int32_t id_of(uint32_t row) {
    return row < kNoRow ? static_cast<int32_t>(row) : -1;
  }
};

/// Strides count elements.
struct TableView {
  const void* data;
  DType dtype;  // E8M0 scales are uint8.
  int64_t row_stride;
  int64_t column_stride;

  [[nodiscard]] NARROWS_INLINE int64_t index(int64_t row, int64_t column) const {
    return row * row_stride + column * column_stride;
  }
};

struct LookupParams {
  static constexpr int kGroup = 32;

  /// The ids lie in contiguous runs of `run`, `run_stride` apart, so that one layer's slice of the hashes needs no
  /// copy.
  Ids ids;
  int64_t count;
  int64_t run;
  int64_t run_stride;

  TableView table;
  TableView scales;  // Unused for bfloat16.
  int64_t rows;
  int64_t width;
  uint16_t* out;

  [[nodiscard]] NARROWS_INLINE int64_t id(int64_t index) const { return ids[index / run * run_stride + index % run]; }
  [[nodiscard]] NARROWS_INLINE bool contains(int64_t row) const { return row >= 0 && row < rows; }

  [[nodiscard]] NARROWS_INLINE float scale(int64_t row, int64_t group) const {
    return load_scale(scales.data, scales.dtype, scales.index(row, group));
  }
};

/// The three reductions over one residual stream of one token.
struct GateAccum {
  float dot = 0;
  float residual_squares = 0;
  float key_squares = 0;

  NARROWS_INLINE void add(float residual, float weight, float key) {
    dot += residual * weight * key;
    residual_squares += residual * residual;
    key_squares += key * key;
  }
};

struct GateParams {
  ResidualShape shape;
  ResidualView residual;
  ResidualView key;
  ResidualView value;
  ResidualView weight;  // A stream's row is weight.row(stream).
  const uint8_t* mask;  // May be null.
  float eps;
  ResidualView out;

  [[nodiscard]] NARROWS_INLINE bool applies(int64_t token) const { return mask == nullptr || mask[token] != 0; }

  [[nodiscard]] NARROWS_INLINE float gate(const GateAccum& acc) const {
    const auto width = static_cast<float>(shape.width);
    // Each norm has its own square root, since eps squared may underflow float32.
    const float z =
        acc.dot / sqrtf(acc.residual_squares / width + eps) / sqrtf(acc.key_squares / width + eps) / sqrtf(width);
    const float root = sqrtf(larger(fabsf(z), 1e-6F));
    return 1 / (1 + expf(z < 0 ? root : -root));
  }
};

void engram_hash_cuda(const DeviceCall& call, const HashParams& params);
std::string_view engram_hash_cuda_unsupported_reason(const DeviceCall& call, const HashParams& params);

template <cpu::Isa kIsa>
void engram_lookup_cpu(const Context& context, const LookupParams& params);
void engram_lookup_cuda(const DeviceCall& call, const LookupParams& params);
std::string_view engram_lookup_cuda_unsupported_reason(const DeviceCall& call, const LookupParams& params);
/// Visits the rows in ascending order, which pays for a table in host memory.
void engram_lookup_sorted_cuda(const DeviceCall& call, const LookupParams& params);
std::string_view engram_lookup_sorted_cuda_unsupported_reason(const DeviceCall& call, const LookupParams& params);

template <cpu::Isa kIsa>
void engram_gate_cpu(const Context& context, const GateParams& params);
void engram_gate_cuda(const DeviceCall& call, const GateParams& params);
std::string_view engram_gate_cuda_unsupported_reason(const DeviceCall& call, const GateParams& params);

/// The current GPU's address for a byte of host memory, or null unless that is pinned.
const void* pinned_address(const void* host);

}  // namespace narrows
