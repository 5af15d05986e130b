// A thread reads a group's members twice: for each column's maximum logit, and then for the softmax-weighted sum. Its
// accumulators stay in L1.
#include "cpu/vector_formats.h"
#include "cpu/vector_math.h"
#include "ops/compressor/params.h"

namespace narrows {
namespace {

namespace simd = cpu::NARROWS_ISA;
using simd::F32;
using simd::kLanes;

constexpr int64_t kElementsWorthAThread = 32768;

NARROWS_INLINE F32 vector_of(Floats floats, int64_t vector) {
  return simd::load_floats(floats.data, floats.dtype, vector * kLanes);
}

NARROWS_INLINE F32 logits_of(const GroupMember& member, int64_t vector) {
  const F32 logits = vector_of(member.logits, vector);
  return member.bias == nullptr ? logits : logits + vector_of({member.bias}, vector);
}

class GroupWorker {
 public:
  explicit GroupWorker(const CompressorParams& params) : params_(params), vectors_(params.columns / kLanes) {}

  void run(int64_t row, const TokenGroup& group) {
    params_.write_indices(row, group);
    const int64_t bytes = params_.columns * float_bytes(params_.norm.weight.dtype);
    void* latent = static_cast<uint8_t*>(params_.latent) + row * bytes;
    if (group.is_padding()) {
      memset(latent, 0, bytes);
    } else if (params_.is_gated()) {
      pool(group);
      normalize({acc_}, latent);
    } else {
      normalize(params_.member(group, 0).values, latent);
    }
  }

 private:
  template <class Body>
  NARROWS_INLINE void for_each_member_vector(const TokenGroup& group, Body body) const {
    const int64_t vectors = vectors_;
    for (int index = 0; index < params_.members(); ++index) {
      const GroupMember member = params_.member(group, index);
      for (int64_t vector = 0; vector < vectors && member.exists(); ++vector) body(member, vector);
    }
  }

  /// Leaves the weighted averages in acc_.
  void pool(const TokenGroup& group) {
    for (int64_t vector = 0; vector < vectors_; ++vector) {
      max_logits_[vector] = simd::broadcast(-INFINITY);
      denominators_[vector] = acc_[vector] = F32{};
    }
    for_each_member_vector(group, [&](const GroupMember& member, int64_t vector) {
      const F32 logits = logits_of(member, vector);
      max_logits_[vector] = logits > max_logits_[vector] ? logits : max_logits_[vector];
    });
    for_each_member_vector(group, [&](const GroupMember& member, int64_t vector) {
      const F32 probs = simd::exponential(logits_of(member, vector) - max_logits_[vector]);
      denominators_[vector] += probs;
      acc_[vector] = simd::multiply_add(probs, vector_of(member.values, vector), acc_[vector]);
    });
    for (int64_t vector = 0; vector < vectors_; ++vector) acc_[vector] /= denominators_[vector];
  }

  /// The first pass rounds the averages to the output's dtype by storing them.
  void normalize(Floats averages, void* latent) const {
    const RmsNorm norm = params_.norm;
    const Floats rounded = {latent, norm.weight.dtype};
    const int64_t vectors = vectors_;
    F32 squares = {};
    for (int64_t vector = 0; vector < vectors; ++vector) {
      simd::store_floats(latent, rounded.dtype, vector * kLanes, vector_of(averages, vector));
      squares += vector_of(rounded, vector) * vector_of(rounded, vector);
    }
    float sum = 0;
    for (int lane = 0; lane < kLanes; ++lane) sum += squares[lane];
    const float factor = norm.factor(sum, params_.columns);
    for (int64_t vector = 0; vector < vectors; ++vector) {
      simd::store_floats(latent, rounded.dtype, vector * kLanes,
                         vector_of(rounded, vector) * factor * vector_of(norm.weight, vector));
    }
  }

  const CompressorParams& params_;
  const int64_t vectors_;
  F32 max_logits_[kMaxCompressorColumns / kLanes];
  F32 denominators_[kMaxCompressorColumns / kLanes];
  F32 acc_[kMaxCompressorColumns / kLanes];
};

void store_token(const StoredToken token, int64_t width) {
  for (int64_t vector = 0; vector < width / kLanes && token.state != nullptr; ++vector) {
    simd::store(token.state + vector * kLanes, vector_of(token.kv, vector));
    simd::store(token.state + width + vector * kLanes, vector_of(token.gate, vector));
  }
}

}  // namespace

template <>
void compress_kv_cpu<cpu::Isa::NARROWS_ISA>(const Context& context, const CompressorParams& params) {
  const int64_t groups_worth_a_thread = ceil_div(kElementsWorthAThread, params.members() * params.columns);
  for_each_range(context, params.result_rows, groups_worth_a_thread, [&](int64_t first, int64_t last) {
    GroupWorker worker(params);
    GroupCursor cursor;
    for (int64_t row = first; row < last; ++row) worker.run(row, cursor.at(params, row));
  });
  const int64_t tokens_worth_a_thread = ceil_div(kElementsWorthAThread, params.width());
  for_each_range(context, params.max_stored(), tokens_worth_a_thread, [&](int64_t first, int64_t last) {
    for (int64_t index = first; index < last; ++index) {
      store_token(params.stored_token(static_cast<int>(index)), params.width());
    }
  });
}

}  // namespace narrows
