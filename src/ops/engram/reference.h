// The scalar references of the Engram operators, as loop bodies for either device.
#pragma once

#include "ops/engram/params.h"

namespace narrows {

/// Call i does token i.
struct ReferenceHash {
  HashParams params;

  NARROWS_INLINE void operator()(int64_t token) const {
    int32_t* out = params.out + token * params.layers * params.columns();
    const RowLocation location = params.requests.locate(token);
    if (location.is_padding()) {
      for (int i = 0; i < params.layers * params.columns(); ++i) out[i] = -1;
      return;
    }
    const HashParams::Window window = params.window(token, location.sequence);
    for (int layer = 0; layer < params.layers; ++layer) {
      uint64_t offset = 0;
      for (int length = 2; length <= params.max_ngram; ++length) {
        const uint64_t hash = params.hash(window, layer, length);
        for (int head = 0; head < params.heads; ++head) {
          const uint32_t size = params.bucket_size(layer, (length - 2) * params.heads + head);
          *out++ = HashParams::id_of(HashParams::first_row(offset, size) + static_cast<uint32_t>(hash % size));
          offset += size;
        }
      }
    }
  }
};

/// Call i does element i of the result.
struct ReferenceLookup {
  LookupParams params;

  NARROWS_INLINE void operator()(int64_t index) const {
    const int64_t row = params.id(index / params.width);
    params.out[index] = params.contains(row) ? element(row, index % params.width) : 0;
  }

  [[nodiscard]] NARROWS_INLINE uint16_t element(int64_t row, int64_t column) const {
    const TableView& table = params.table;
    if (table.dtype == DType::kBFloat16) return static_cast<const uint16_t*>(table.data)[table.index(row, column)];
    const uint8_t code = static_cast<const uint8_t*>(table.data)[table.index(row, column)];
    const float value = decode(table.dtype == DType::kInt8 ? CodeType::kInt8 : CodeType::kFp8, code);
    return encode_bfloat16(value * params.scale(row, column / LookupParams::kGroup));
  }
};

/// Call i does row i of the result.
struct ReferenceGate {
  GateParams params;

  NARROWS_INLINE void operator()(int64_t index) const {
    const auto [tokens, streams, width, dtype] = params.shape;
    const int64_t token = index / streams;
    const auto stream = static_cast<int>(index % streams);
    const uint8_t* residual = params.residual.row(token, stream);
    uint8_t* out = params.out.row(token, stream);
    if (!params.applies(token)) {
      memcpy(out, residual, static_cast<size_t>(width) * (dtype == DType::kFloat32 ? 4 : 2));
      return;
    }
    GateAccum acc;
    for (int column = 0; column < width; ++column) {
      acc.add(load_float(residual, dtype, column), load_float(params.weight.row(stream), DType::kFloat32, column),
              load_float(params.key.row(token, stream), dtype, column));
    }
    const float gate = params.gate(acc);
    for (int column = 0; column < width; ++column) {
      const float value = load_float(params.value.row(token), dtype, column);
      store_float(out, dtype, column, load_float(residual, dtype, column) + gate * value);
    }
  }
};

}  // namespace narrows
