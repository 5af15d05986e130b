// The loop bodies that pack and unpack one weight matrix. They run once, at load time, on either device.
#pragma once

#include <cstdint>

#include "formats/packed_matrix.h"
#include "narrows/weight.h"

namespace narrows {

/// Codes as WeightParts::values holds them.
struct UnpackedCodes {
  const uint8_t* data;
  int64_t stride;
  CodeType type;
  bool two_per_byte;
  ColumnRange columns;

  /// Zero outside `columns`.
  [[nodiscard]] NARROWS_INLINE int8_t at(int64_t n, int64_t k) const {
    if (k < columns.first || k >= columns.last) return 0;
    const uint8_t* row = data + n * stride;
    if (!two_per_byte) return static_cast<int8_t>(row[k]);
    const uint8_t nibble = load_code(type, row, k);
    return static_cast<int8_t>(is_integer(type) ? decode_int4(nibble) : nibble);
  }
};

/// Call n reports on row n of a weight with four-bit codes or with groups.
struct InspectRow {
  static constexpr uint8_t kCodeOutOfRange = 1;
  static constexpr uint8_t kBadScale = 2;
  static constexpr uint8_t kProductsDoNotFitInt8 = 4;

  UnpackedCodes codes;
  const float* group_scale;  // Null for a per-channel weight, which counts as one group.
  int64_t groups;
  int64_t group_size;
  ScaleType scale_type;
  uint8_t* findings;

  NARROWS_INLINE void operator()(int64_t n) const {
    uint8_t found = 0;
    for (int64_t group = 0; group < groups; ++group) {
      int low = 0;
      int high = 0;
      for (int64_t k = group * group_size; k < (group + 1) * group_size; ++k) {
        low = smaller<int>(low, codes.at(n, k));
        high = larger<int>(high, codes.at(n, k));
      }
      const int bias = nibble_bias(codes.type);
      if (codes_per_byte(codes.type) == 2 && (low + bias < 0 || high + bias > 15)) found |= kCodeOutOfRange;
      const float scale = group_scale == nullptr ? 1 : group_scale[n * groups + group];
      if (!holds_scale(scale_type, scale)) found |= kBadScale;
      if (!fits_int8(scale) || !fits_int8(scale * static_cast<float>(low)) ||
          !fits_int8(scale * static_cast<float>(high))) {
        found |= kProductsDoNotFitInt8;
      }
    }
    findings[n] = found;
  }

  static NARROWS_INLINE bool fits_int8(float value) {
    return value >= -128 && value <= 127 && static_cast<float>(round_to_int(value)) == value;
  }
};

/// Each call packs a run of one row. The storage starts out zeroed, but some codes are stored with an offset,
/// so the calls cover the padded rows and columns too.
struct PackCodes {
  static constexpr int64_t kRun = 64;

  UnpackedCodes from;
  int64_t rows;
  PackedMatrix to;

  [[nodiscard]] NARROWS_INLINE int64_t runs_per_row() const { return to.row_bytes * codes_per_byte(to.type) / kRun; }

  NARROWS_INLINE void operator()(int64_t index) const {
    const int64_t n = index / runs_per_row();
    const int64_t first = index % runs_per_row() * kRun;
    int8_t run[kRun] = {};
    for (int k = 0; n < rows && k < kRun; ++k) run[k] = from.at(n, first + k);
    const bool four_bits = to.has_nibbles();
    const int bias = nibble_bias(to.type);
    for (int k = 0; k < kRun; k += 4) {
      if (four_bits && k % 32 >= 16) continue;
      uint8_t* quad = const_cast<uint8_t*>(to.codes) + to.code_offset(n, first + k);
      for (int i = k; i < k + 4; ++i) {
        quad[i - k] =
            static_cast<uint8_t>(four_bits ? (run[i] + bias) | ((run[i + 16] + bias) << 4) : run[i] ^ to.flip());
      }
    }
  }
};

/// Call n fills in row n's group scales and its sum, whichever the matrix has.
struct PackRowScales {
  UnpackedCodes codes;
  const float* group_scale;
  int64_t groups;
  PackedMatrix to;

  NARROWS_INLINE void operator()(int64_t n) const {
    void* packed = const_cast<void*>(to.group_scale);
    for (int64_t group = 0; packed != nullptr && group < groups; ++group) {
      encode_scale(to.group_scale_type, packed, to.group_index(n, group), group_scale[n * groups + group]);
    }
    if (to.row_sums == nullptr) return;
    int32_t sum = 0;
    for (int64_t k = codes.columns.first; k < codes.columns.last; ++k) sum += codes.at(n, k);
    const_cast<int32_t*>(to.row_sums)[n] = sum;
  }
};

/// Each call reads a run of one row, and writes to the outputs that are not null.
struct UnpackRun {
  static constexpr int64_t kRun = 32;

  PackedMatrix from;
  ColumnRange columns;
  uint8_t* values;
  float* group_scale;
  float* real_values;

  [[nodiscard]] NARROWS_INLINE int64_t width() const { return columns.last - columns.first; }

  NARROWS_INLINE void operator()(int64_t index) const {
    const int64_t n = index / ceil_div(width(), kRun);
    const int64_t first = index % ceil_div(width(), kRun) * kRun;
    for (int64_t column = first; column < smaller(first + kRun, width()); ++column) {
      const int64_t k = columns.first + column;
      if (group_scale != nullptr && k % from.group_size == 0) {
        group_scale[(n * width() + k) / from.group_size] = from.group_scale_at(n, k);
      }
      if (values != nullptr) values[n * width() + column] = from.code(n, k);
      if (real_values != nullptr) real_values[n * width() + column] = real_value(n, k);
    }
  }

  [[nodiscard]] NARROWS_INLINE float real_value(int64_t n, int64_t k) const {
    return decode(from.type, from.code(n, k)) * from.group_scale_at(n, k) * from.scale_at(n, from.block_of(k));
  }
};

}  // namespace narrows
