// What a packed weight keeps beside its PackedMatrix, so that unpacking gives back every value exactly.
#pragma once

#include <cstdint>

#include "formats/scale_types.h"

namespace narrows {

/// Kernels read the row's scale times 2^exponent, and its group scales divided by that.
struct RebasedRow {
  float scale = 0;
  int32_t exponent = 0;
  /// The row's entries in RestoreTables::rounded.
  uint32_t first_rounded = 0;
  uint32_t rounded_count = 0;
};

/// An E4M3 code times 2^shift, rounded. Only a result below 2^-6, the smallest normal number, can be inexact.
NARROWS_INLINE uint8_t shift_e4m3(uint8_t code, int shift) {
  const int field = (code >> 3) & 15;
  if (field > 0 && field + shift > 0 && field + shift < 15 && (code & 0x7F) != kE4M3Nan) {
    return static_cast<uint8_t>(code + shift * 8);
  }
  return encode_e4m3(decode_e4m3(code) * power_of_two(clamped(shift, -32, 32)));
}

/// Each pointer is null if the weight has no such table.
struct RestoreTables {
  int64_t group_size = 0;
  /// In one row, without padding.
  int64_t groups = 0;
  RebasedRow* rows = nullptr;
  /// [N, groups], where kernels read only a rounded copy, or none.
  ScaleType group_scale_type = ScaleType::kNone;
  void* group_scale = nullptr;
  /// The codes that folding changed beyond recovery, each as column · 256 + code, by rising column.
  uint32_t* rounded = nullptr;
  /// For each stored column, or -1 in padding; and the inverse.
  int32_t* public_column = nullptr;
  int32_t* stored_column = nullptr;
};

}  // namespace narrows
