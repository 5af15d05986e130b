// Division by a number that is known before a kernel starts. The GPU has no integer divider, and a chain of emulated
// divisions delays a CTA by a good part of a microsecond.
#pragma once

#include <bit>
#include <cstdint>

#include "core/portable.h"

namespace narrows {

/// A multiplication by the rounded-up reciprocal, after Granlund and Montgomery.
class FastDivmod {
 public:
  /// `value` is positive.
  constexpr explicit FastDivmod(int value = 1)
      : value_(value),
        shift_(static_cast<int>(std::bit_width(static_cast<uint32_t>(value - 1)))),
        multiplier_(static_cast<uint32_t>((((uint64_t{1} << shift_) - value) << 32) / value + 1)) {}

  [[nodiscard]] NARROWS_INLINE int value() const { return value_; }

  /// number / value(), for a number that is not negative.
  [[nodiscard]] NARROWS_INLINE int divide(int number) const {
    const auto bits = static_cast<uint32_t>(number);
    return static_cast<int>((static_cast<uint32_t>(uint64_t{bits} * multiplier_ >> 32) + bits) >> shift_);
  }

 private:
  int value_;
  int shift_;
  uint32_t multiplier_;
};

}  // namespace narrows
