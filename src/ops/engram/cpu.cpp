#include "kernels/residual/cpu.h"

#include "ops/engram/params.h"

namespace narrows {
namespace {

namespace simd = cpu::NARROWS_ISA;
using simd::F32;

/// A prefetch never faults, so it does not page in a memory-mapped table from disk.
NARROWS_INLINE void prefetch_row(const LookupParams& params, int64_t row) {
  if (!params.contains(row)) return;
  const auto address = [row](const TableView& view) {
    return static_cast<const uint8_t*>(view.data) + view.index(row, 0) * size_of(view.dtype);
  };
  const int64_t bytes = params.width * size_of(params.table.dtype);
  for (int64_t byte = 0; byte < bytes; byte += 64) __builtin_prefetch(address(params.table) + byte);
  __builtin_prefetch(address(params.table) + bytes - 1);
  if (params.table.dtype != DType::kBFloat16) __builtin_prefetch(address(params.scales));
}

template <CodeType kCode>
NARROWS_INLINE void decode_row(const LookupParams& params, int64_t row, uint16_t* out) {
  const uint8_t* codes = static_cast<const uint8_t*>(params.table.data) + params.table.index(row, 0);
  for (int64_t first = 0; first < params.width; first += LookupParams::kGroup) {
    const float scale = params.scale(row, first / LookupParams::kGroup);
    for (int64_t column = first; column < first + LookupParams::kGroup; column += simd::kLanes) {
      const F32 values = simd::decode_lanes(kCode, simd::load_bytes(codes + column));
      simd::store_floats(out, DType::kBFloat16, column, values * scale);
    }
  }
}

void look_up(const LookupParams params, int64_t first, int64_t last) {
  constexpr int64_t kRowsAhead = 8;
  for (int64_t index = first; index < smaller(first + kRowsAhead, last); ++index)
    prefetch_row(params, params.id(index));
  for (int64_t index = first; index < last; ++index) {
    if (index + kRowsAhead < last) prefetch_row(params, params.id(index + kRowsAhead));
    const int64_t row = params.id(index);
    uint16_t* out = params.out + index * params.width;
    if (!params.contains(row)) {
      memset(out, 0, params.width * sizeof(*out));
    } else if (params.table.dtype == DType::kBFloat16) {
      memcpy(out, static_cast<const uint16_t*>(params.table.data) + params.table.index(row, 0),
             params.width * sizeof(*out));
    } else if (params.table.dtype == DType::kInt8) {
      decode_row<CodeType::kInt8>(params, row, out);
    } else {
      decode_row<CodeType::kFp8>(params, row, out);
    }
  }
}

void gate_row(const GateParams& params, int64_t token, int stream) {
  const DType dtype = params.shape.dtype;
  const uint8_t* residual = params.residual.row(token, stream);
  uint8_t* out = params.out.row(token, stream);
  if (!params.applies(token)) {
    memcpy(out, residual, params.shape.width * size_of(dtype));
    return;
  }
  const uint8_t* key = params.key.row(token, stream);
  const uint8_t* weight = params.weight.row(stream);
  F32 dot = {};
  F32 residual_squares = {};
  F32 key_squares = {};
  simd::for_each_vector(0, params.shape.width, [&](simd::Columns columns) {
    const F32 x = columns.load(residual, dtype);
    const F32 k = columns.load(key, dtype);
    dot = simd::multiply_add(x * columns.load(weight), k, dot);
    residual_squares = simd::multiply_add(x, x, residual_squares);
    key_squares = simd::multiply_add(k, k, key_squares);
  });
  const F32 gate = simd::broadcast(
      params.gate({simd::lane_sum(dot), simd::lane_sum(residual_squares), simd::lane_sum(key_squares)}));
  const uint8_t* value = params.value.row(token);
  simd::for_each_vector(0, params.shape.width, [&](simd::Columns columns) {
    columns.store(out, dtype, simd::multiply_add(gate, columns.load(value, dtype), columns.load(residual, dtype)));
  });
}

}  // namespace

template <>
void engram_lookup_cpu<cpu::Isa::NARROWS_ISA>(const Context& context, const LookupParams& params) {
  constexpr int64_t kRowsWorthAThread = 128;
  for_each_range(context, params.count, kRowsWorthAThread,
                 [&](int64_t first, int64_t last) { look_up(params, first, last); });
}

template <>
void engram_gate_cpu<cpu::Isa::NARROWS_ISA>(const Context& context, const GateParams& params) {
  for_each_range(context, params.shape.tokens, simd::token_grain(params.shape), [&](int64_t first, int64_t last) {
    for (int64_t token = first; token < last; ++token) {
      for (int stream = 0; stream < params.shape.streams; ++stream) gate_row(params, token, stream);
    }
  });
}

}  // namespace narrows
