// The compressor's scalar reference, for either device.
#pragma once

#include "ops/compressor/params.h"

namespace narrows {

/// Writes one row of the result.
struct ReferencePool {
  CompressorParams params;

  NARROWS_INLINE void operator()(int64_t row) const {
    const TokenGroup group = GroupCursor().at(params, row);
    params.write_indices(row, group);
    const DType dtype = params.norm.weight.dtype;
    const int64_t first = row * params.columns;
    double squares = 0;
    for (int64_t column = 0; column < params.columns; ++column) {
      const float value = group.is_padding() ? 0 : rounded_to(dtype, pooled(group, column));
      store_float(params.latent, dtype, first + column, value);
      squares += value * value;
    }
    const float factor = params.norm.factor(static_cast<float>(squares), params.columns);
    for (int64_t column = 0; column < params.columns && !group.is_padding(); ++column) {
      const float value = load_float(params.latent, dtype, first + column);
      store_float(params.latent, dtype, first + column, value * factor * params.norm.weight[column]);
    }
  }

  static NARROWS_INLINE float logit(const GroupMember& member, int64_t column) {
    return member.logits[column] + (member.bias == nullptr ? 0 : member.bias[column]);
  }

  [[nodiscard]] NARROWS_INLINE float pooled(const TokenGroup& group, int64_t column) const {
    if (!params.is_gated()) return params.member(group, 0).values[column];
    float max_logit = -INFINITY;
    for (int index = 0; index < params.members(); ++index) {
      const GroupMember member = params.member(group, index);
      if (member.exists()) max_logit = larger(max_logit, logit(member, column));
    }
    float denominator = 0;
    float acc = 0;
    for (int index = 0; index < params.members(); ++index) {
      const GroupMember member = params.member(group, index);
      if (!member.exists()) continue;
      const float prob = expf(logit(member, column) - max_logit);
      denominator += prob;
      acc += prob * member.values[column];
    }
    return acc / denominator;
  }
};

/// Stores one token.
struct ReferenceStore {
  CompressorParams params;

  NARROWS_INLINE void operator()(int64_t index) const {
    const StoredToken token = params.stored_token(static_cast<int>(index));
    for (int64_t column = 0; column < params.width() && token.state != nullptr; ++column) {
      token.state[column] = token.kv[column];
      token.state[params.width() + column] = token.gate[column];
    }
  }
};

}  // namespace narrows
