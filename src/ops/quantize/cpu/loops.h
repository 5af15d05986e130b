// The inner loops of quantize and dequantize on the CPU. Each covers one rectangle of the tensor.
#pragma once

#include <cstdint>

#include "cpu/vector_formats.h"
#include "ops/quantize/params.h"

namespace narrows::cpu::NARROWS_ISA {

/// A number for each column of a rectangle. With a step of 0 they are all the same, and `values` is one vector of it.
struct ColumnValues {
  const float* values;
  int64_t step;

  [[nodiscard]] NARROWS_INLINE float one(int64_t column) const { return values[column * step]; }
  [[nodiscard]] NARROWS_INLINE F32 vector(int64_t column) const { return load<F32>(values + column * step); }
};

/// kType and kFloat equal the same fields of `params`. Only int8 uses zero points.
template <CodeType kType, DType kFloat>
class Loops {
 public:
  static uint32_t amax(const QuantizeParams& params, const ScaleGroup& area) {
    I32 lanes = {};
    uint32_t rest = 0;
    for_each_vector(
        params, area,
        [&](Row row, int64_t column) {
          const I32 bits = magnitudes(load_floats(row.floats, kFloat, column));
          lanes = bits > lanes ? bits : lanes;
        },
        [&](Row row, int64_t column) { rest = larger(rest, magnitude_bits(load_float(row.floats, kFloat, column))); });
    return larger(rest, largest_lane(lanes));
  }

  /// Updates a running amax for each column, as magnitude_bits.
  static void column_amax(const QuantizeParams& params, const ScaleGroup& area, uint32_t* amax) {
    for_each_vector(
        params, area,
        [=](Row row, int64_t column) {
          const I32 bits = magnitudes(load_floats(row.floats, kFloat, column));
          const I32 before = load<I32>(amax + column);
          store(amax + column, bits > before ? bits : before);
        },
        [=](Row row, int64_t column) {
          amax[column] = larger(amax[column], magnitude_bits(load_float(row.floats, kFloat, column)));
        });
  }

  static void encode_area(const QuantizeParams& params, const ScaleGroup& area, ColumnValues scales,
                          ColumnValues zeros) {
    const float lowest = params.lowest_code();
    // A dynamic scale that is not finite makes its codes zero.
    const auto max_scale_bits = static_cast<int32_t>(params.dynamic ? kInfinityBits - 1 : ~kSignBit);
    for_each_vector(
        params, area,
        [=](Row row, int64_t column) {
          F32 values = load_floats(row.floats, kFloat, column) / scales.vector(column);
          if (kType == CodeType::kInt8) values += zeros.vector(column);
          const U32 codes = encode_lanes(kType, values, lowest);
          store_codes(kType, row.codes, column, magnitudes(scales.vector(column)) > max_scale_bits ? U32{} : codes);
        },
        [=](Row row, int64_t column) {
          float value = load_float(row.floats, kFloat, column) / scales.one(column);
          if (kType == CodeType::kInt8) value += zeros.one(column);
          const bool cleared = static_cast<int32_t>(magnitude_bits(scales.one(column))) > max_scale_bits;
          const uint8_t code = cleared ? 0 : encode(kType, value, lowest);
          uint8_t* byte = row.codes + column / kPerByte;
          *byte = column % kPerByte == 0 ? code : *byte | (code << 4);
        });
  }

  static void decode_area(const QuantizeParams& params, const ScaleGroup& area, ColumnValues scales,
                          ColumnValues zeros) {
    for_each_vector(
        params, area,
        [=](Row row, int64_t column) {
          F32 values = decode_lanes(kType, load_codes(kType, row.codes, column));
          if (kType == CodeType::kInt8) values -= zeros.vector(column);
          store_floats(row.floats, kFloat, column, values * scales.vector(column));
        },
        [=](Row row, int64_t column) {
          float value = decode(kType, load_code(kType, row.codes, column));
          if (kType == CodeType::kInt8) value -= zeros.one(column);
          store_float(row.floats, kFloat, column, value * scales.one(column));
        });
  }

 private:
  static constexpr int kPerByte = codes_per_byte(kType);

  /// Where a row of the rectangle starts in both tensors.
  struct Row {
    void* floats;
    uint8_t* codes;
  };

  /// Calls a body with a Row and a column of the rectangle. The last vector of a row overlaps the one before it, so
  /// only rectangles narrower than a vector go an element at a time.
  template <class VectorBody, class ElementBody>
  static NARROWS_INLINE void for_each_vector(const QuantizeParams& params, ScaleGroup area, VectorBody vector,
                                             ElementBody element) {
    constexpr int64_t kFloatBytes = kFloat == DType::kFloat32 ? 4 : 2;
    for (int64_t index = area.row; index < area.row + area.rows; ++index) {
      const Row row = {static_cast<uint8_t*>(params.floats) + (index * params.float_stride + area.column) * kFloatBytes,
                       params.codes + index * params.code_stride + area.column / kPerByte};
      if (area.columns < kLanes) {
        for (int64_t column = 0; column < area.columns; ++column) element(row, column);
      } else {
        for (int64_t column = 0; column < area.columns - kLanes; column += kLanes) vector(row, column);
        vector(row, area.columns - kLanes);
      }
    }
  }
};

struct LoopTable {
  uint32_t (*amax)(const QuantizeParams& params, const ScaleGroup& area);
  void (*column_amax)(const QuantizeParams& params, const ScaleGroup& area, uint32_t* amax);
  /// Encodes or decodes.
  void (*convert)(const QuantizeParams& params, const ScaleGroup& area, ColumnValues scales, ColumnValues zeros);
};

template <DType kFloat>
LoopTable loops_for(CodeType type, bool encodes) {
  const auto table = [=]<CodeType kType>(Loops<kType, kFloat> /*loops*/) -> LoopTable {
    return {Loops<CodeType::kInt8, kFloat>::amax, Loops<CodeType::kInt8, kFloat>::column_amax,
            encodes ? Loops<kType, kFloat>::encode_area : Loops<kType, kFloat>::decode_area};
  };
  if (type == CodeType::kInt8) return table(Loops<CodeType::kInt8, kFloat>());
  if (type == CodeType::kInt4) return table(Loops<CodeType::kInt4, kFloat>());
  if (type == CodeType::kHiFloat8) return table(Loops<CodeType::kHiFloat8, kFloat>());
  return type == CodeType::kMxFp4 ? table(Loops<CodeType::kMxFp4, kFloat>()) : table(Loops<CodeType::kFp8, kFloat>());
}

inline LoopTable loops_for(const QuantizeParams& params, bool encodes) {
  if (params.float_dtype == DType::kFloat32) return loops_for<DType::kFloat32>(params.rule.type, encodes);
  if (params.float_dtype == DType::kBFloat16) return loops_for<DType::kBFloat16>(params.rule.type, encodes);
  return loops_for<DType::kFloat16>(params.rule.type, encodes);
}

}  // namespace narrows::cpu::NARROWS_ISA
