// One pass over rows of floats: an RMS norm, a rotation, an encoding and a store, each of the first three optional.
// The functions here define its result an element at a time.
#pragma once

#include <cmath>
#include <cstdint>

#include "formats/row_format.h"

namespace narrows {

/// Elements of a float type that only the run time knows.
struct Floats {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;

  [[nodiscard]] NARROWS_INLINE float operator[](int64_t index) const { return load_float(data, dtype, index); }

  [[nodiscard]] NARROWS_INLINE Floats from(int64_t index) const {
    return {static_cast<const uint8_t*>(data) + index * float_bytes(dtype), dtype};
  }
};

NARROWS_INLINE float rounded_to(DType dtype, float value) {
  if (dtype == DType::kFloat32) return value;
  return dtype == DType::kBFloat16 ? decode_bfloat16(encode_bfloat16(value)) : decode_float16(encode_float16(value));
}

struct RowNorm {
  Floats weight;  // Null for no norm.
  Floats bias;    // May be null.
  float eps = 0;
  /// Whether the result is rounded to the type of the input. It must be if a rotation follows.
  bool rounds = true;

  [[nodiscard]] NARROWS_INLINE float factor(float sum_of_squares, int64_t columns) const {
#ifdef __CUDA_ARCH__
    return rsqrtf(__fdividef(sum_of_squares, static_cast<float>(columns)) + eps);
#else
    return 1 / sqrtf(sum_of_squares / static_cast<float>(columns) + eps);
#endif
  }
};

/// Where the two members of each pair lie before and after their rotation. No norm precedes kAdjacentToHalves.
enum class Pairing { kAdjacent, kHalves, kAdjacentToHalves };

/// Turns the last `width` columns, and rounds them to the type of the input.
struct Rotation {
  int64_t width = 0;
  Pairing pairing = Pairing::kAdjacent;
  /// A row for each token, of one type.
  Floats cos;
  Floats sin;
  int64_t stride = 0;
  /// 0, or width / 2 if the second member of a pair has entries of its own, that far behind the first's.
  int64_t second_entries = 0;
  bool inverse = false;

  /// One member of a rotated pair. `sine` is negated for the first. Each product is rounded, on the GPU too.
  static NARROWS_INLINE float turn(float own, float other, float cosine, float sine) {
#ifdef __CUDA_ARCH__
    return __fadd_rn(__fmul_rn(own, cosine), __fmul_rn(other, sine));
#else
    return own * cosine + other * sine;
#endif
  }

  [[nodiscard]] NARROWS_INLINE float sign(bool second) const { return second != inverse ? 1 : -1; }
};

struct RowJob {
  /// The fast kernels take a row in pieces of this many columns.
  static constexpr int kPiece = 16;
  static constexpr int kMaxColumns = 8192;
  static constexpr int kMaxRotated = 1024;

  /// [tokens, heads, columns], with strides in elements.
  Floats input;
  int64_t tokens = 0;
  int64_t heads = 1;
  int64_t columns = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;

  RowNorm norm;
  /// Null, or contiguous rows of the input's type, which receive the result of the norm.
  void* normalized = nullptr;
  Rotation rotation;

  RowFormat format;
  /// Each token's slot. Without numbers, a row's page is its token and its place is its head.
  Slots slots;

  [[nodiscard]] NARROWS_INLINE int64_t rows() const { return tokens * heads; }

  [[nodiscard]] NARROWS_INLINE Floats row(int64_t token, int64_t head) const {
    return input.from(token * token_stride + head * head_stride);
  }
};

/// Does `span` columns of one row. That is all of them, unless the job has neither a norm nor codes.
struct ReferenceRows {
  RowJob job;
  int64_t span;

  struct Row {
    Floats input;
    int64_t token;
    float factor;
  };

  NARROWS_INLINE void operator()(int64_t index) const {
    const int64_t spans = ceil_div(job.columns, span);
    const int64_t number = index / spans;
    const int64_t first = index % spans * span;
    const int64_t last = smaller(first + span, job.columns);
    RowSite place = {number / job.heads, number % job.heads};
    Row row = {job.row(place.page, place.place), place.page, 0};
    if (job.norm.weight.data != nullptr) row.factor = job.norm.factor(sum_of_squares(row), job.columns);
    for (int64_t column = first; column < last && job.normalized != nullptr; ++column) {
      store_float(job.normalized, job.input.dtype, number * job.columns + column, normalized(row, column));
    }
    if (job.slots.numbers != nullptr) {
      const int64_t slot = job.slots[row.token];
      if (!job.slots.holds(slot)) return;
      place = job.slots.locate(slot);
    }
    const RowFormat& format = job.format;
    for (int64_t group = 0; group * format.group_size < format.coded; ++group) encode_group(row, place, group);
    for (int64_t column = larger(first, format.coded); column < last; ++column) {
      store_float(format.floats.at(place) + format.float_offset(column), format.float_dtype, 0, rotated(row, column));
    }
  }

  [[nodiscard]] NARROWS_INLINE float sum_of_squares(const Row& row) const {
    double sum = 0;
    for (int64_t column = 0; column < job.columns; ++column) sum += row.input[column] * row.input[column];
    return static_cast<float>(sum);
  }

  [[nodiscard]] NARROWS_INLINE float normalized(const Row& row, int64_t column) const {
    if (job.norm.weight.data == nullptr) return row.input[column];
    float value = row.input[column] * row.factor * job.norm.weight[column];
    if (job.norm.bias.data != nullptr) value += job.norm.bias[column];
    return job.norm.rounds ? rounded_to(job.input.dtype, value) : value;
  }

  [[nodiscard]] NARROWS_INLINE float rotated(const Row& row, int64_t column) const {
    const Rotation& rotation = job.rotation;
    const int64_t start = job.columns - rotation.width;
    if (column < start) return normalized(row, column);
    const int64_t half = rotation.width / 2;
    const bool ends_adjacent = rotation.pairing == Pairing::kAdjacent;
    const int64_t pair = ends_adjacent ? (column - start) / 2 : (column - start) % half;
    const int64_t member = ends_adjacent ? (column - start) % 2 : (column - start) / half;
    const auto value = [&](int64_t which) {
      return normalized(row, start + (rotation.pairing == Pairing::kHalves ? which * half + pair : 2 * pair + which));
    };
    const int64_t entry = row.token * rotation.stride + member * rotation.second_entries + pair;
    const float cosine = rotation.cos[entry];
    const float sine = rotation.sin[entry];
    return rounded_to(job.input.dtype,
                      Rotation::turn(value(member), value(1 - member), cosine, rotation.sign(member == 1) * sine));
  }

  NARROWS_INLINE void encode_group(const Row& row, RowSite place, int64_t group) const {
    const RowFormat& format = job.format;
    const int64_t first = group * format.group_size;
    const int64_t last = smaller(first + format.group_size, format.coded);
    uint32_t largest = 0;
    for (int64_t column = first; column < last; ++column)
      largest = larger(largest, magnitude_bits(rotated(row, column)));
    const float scale = format.given == nullptr ? format.derive_scale(largest) : format.given[0];
    if (format.given == nullptr) format.write_scale(place, group, scale);
    for (int64_t column = first; column < last; ++column) {
      float value = rotated(row, column) / scale;
      if (format.given != nullptr) value += format.given[1];
      if (format.through_float16) value = rounded_to(DType::kFloat16, value);
      const uint8_t code = is_finite(scale) ? encode(format.rule.type, value, format.lowest_code()) : 0;
      uint8_t& byte = format.codes.at(place)[format.code_offset(column)];
      byte = column % codes_per_byte(format.rule.type) == 0 ? code : byte | code << 4;
    }
  }
};

}  // namespace narrows
