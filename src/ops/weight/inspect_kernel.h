// Checks a weight's codes and groups before it is packed, and finds out which form can hold them.
#pragma once

#include <cstdint>

#include "formats/restore_tables.h"
#include "ops/weight/source_matrix.h"

namespace narrows {

NARROWS_INLINE bool is_integer_within(float value, float lowest, float highest) {
  return value >= lowest && value <= highest && static_cast<float>(round_to_int(value)) == value;
}

NARROWS_INLINE bool fits_int8(float value) { return is_integer_within(value, -128, 127); }

/// Whether folding a group scale into `code` by this shift can be undone.
NARROWS_INLINE bool folds_exactly(uint8_t code, int shift) {
  return shift_e4m3(shift_e4m3(code, shift), -shift) == code;
}

struct RowFindings {
  static constexpr uint32_t kCodeOutOfRange = 1;
  static constexpr uint32_t kBadScale = 2;
  static constexpr uint32_t kBadZeroPoint = 4;
  static constexpr uint32_t kNeedsGeneralForm = 8;

  uint32_t flags = 0;
  /// RebasedRow::exponent, for group scales that are kept and for those that are folded into the codes.
  int32_t exponent = 0;
  int32_t folded_exponent = 0;
  /// The codes that do not fold exactly.
  uint32_t rounded = 0;
};

/// Call n reports on row n of a weight with four-bit codes or with groups.
struct InspectRow {
  SourceMatrix from;
  /// The scheme's, and that of its usual packed form.
  ScaleType scale_type;
  ScaleType stored_type;
  bool has_fp8_activations;
  RowFindings* findings;

  NARROWS_INLINE void operator()(int64_t n) const {
    RowFindings found;
    float largest = 0;
    for (int64_t group = 0; from.group_scale != nullptr && group < from.groups; ++group) {
      largest = larger(largest, fabsf(from.scale_of(n, group)));
      if (!holds_scale(scale_type, from.scale_of(n, group))) found.flags |= RowFindings::kBadScale;
    }
    if (found.flags == 0) {
      found.exponent = exponent_for(largest);
      for (int64_t group = 0; group < from.groups; ++group) found.flags |= inspect_group(n, group, found.exponent);
      if (from.type == CodeType::kFp8) try_folding(n, found);
    }
    findings[n] = found;
  }

  /// The largest float16 group scale lies in [128, 256), so that its product with any code is a finite float16.
  [[nodiscard]] NARROWS_INLINE int exponent_for(float largest) const {
    if (scale_type == ScaleType::kE8M0) return exponent_of_e8m0(largest);
    int exponent = 0;
    frexpf(largest, &exponent);
    return exponent - 8;
  }

  [[nodiscard]] NARROWS_INLINE uint32_t inspect_group(int64_t n, int64_t group, int exponent) const {
    uint32_t flags = 0;
    const bool has_nibbles = codes_per_byte(from.type) == 2;
    // Two codes to a byte are all in range, so they are read only where the form depends on them.
    const bool reads_codes = has_nibbles && (!from.two_per_byte || stored_type == ScaleType::kInt8);
    const Extremes codes = reads_codes ? extremes(n, group) : Extremes();
    const int bias = nibble_bias(from.type);
    if (codes.low + bias < 0 || codes.high + bias > 15) flags |= RowFindings::kCodeOutOfRange;
    const float limit = has_nibbles ? 8 : 128;
    if (from.zero_point != nullptr && !is_integer_within(from.zero_point[n * from.groups + group], -limit, limit - 1)) {
      flags |= RowFindings::kBadZeroPoint;
    }
    const float scale = from.scale_of(n, group);
    bool fits = true;
    if (stored_type == ScaleType::kInt8) {
      fits = fits_int8(scale) && fits_int8(scale * static_cast<float>(codes.low)) &&
             fits_int8(scale * static_cast<float>(codes.high));
    } else if (stored_type == ScaleType::kFloat16) {
      fits = holds_scale(stored_type, scale, exponent);
    } else if (stored_type == ScaleType::kRightShift && has_fp8_activations) {
      fits = exponent - exponent_of_e8m0(scale) <= kMaxShiftInFp8 || extremes(n, group).magnitudes == 0;
    }
    return fits ? flags : flags | RowFindings::kNeedsGeneralForm;
  }

  struct Extremes {
    int low = 0;
    int high = 0;
    /// The union of the magnitude bits of E2M1 codes.
    int magnitudes = 0;
  };

  [[nodiscard]] NARROWS_INLINE Extremes extremes(int64_t n, int64_t group) const {
    Extremes found;
    const int64_t size = from.group_size();
    for (int64_t k = group * size; k < (group + 1) * size; ++k) {
      found = {smaller<int>(found.low, from.at(n, k)), larger<int>(found.high, from.at(n, k)),
               found.magnitudes | (from.at(n, k) & 7)};
    }
    return found;
  }

  /// Folding puts the row's largest magnitude in (224, 448].
  NARROWS_INLINE void try_folding(int64_t n, RowFindings& found) const {
    constexpr int kLowest = -160;  // Below any that a code other than zero asks for.
    const int64_t size = from.group_size();
    int exponent = kLowest;
    for (int64_t group = 0; group < from.groups; ++group) {
      uint8_t top = 0;
      for (int64_t k = group * size; k < (group + 1) * size; ++k) {
        const auto fields = static_cast<uint8_t>(from.at(n, k) & 0x7F);
        if (fields != kE4M3Nan) top = larger(top, fields);
      }
      // Adding an eighth of a binade rounds 480 up to 512, and leaves 448 below it.
      const int own = static_cast<int>((float_bits(decode_e4m3(top)) + (1U << 20)) >> 23) - 127 - 8;
      if (top != 0) exponent = larger(exponent, own + exponent_of_e8m0(from.scale_of(n, group)));
    }
    found.folded_exponent = exponent == kLowest ? 0 : exponent;
    for (int64_t group = 0; group < from.groups; ++group) {
      const int shift = exponent_of_e8m0(from.scale_of(n, group)) - found.folded_exponent;
      for (int64_t k = group * size; k < (group + 1) * size; ++k) {
        found.rounded += folds_exactly(static_cast<uint8_t>(from.at(n, k)), shift) ? 0 : 1;
      }
    }
  }
};

}  // namespace narrows
