// A thread streams through a group's members twice, for the largest logits and then for the sums, which stay in L1.
#include "cpu/vector_formats.h"
#include "cpu/vector_math.h"
#include "ops/compressor/kernels.h"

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
      normalize({sums_}, latent);
    } else {
      normalize(params_.member(group, 0).values, latent);
    }
  }

 private:
  template <class Body>
  NARROWS_INLINE void for_each_member_vector(const TokenGroup& group, Body body) const {
    const int64_t vectors = vectors_;
    for (int number = 0; number < params_.members(); ++number) {
      const GroupMember member = params_.member(group, number);
      for (int64_t vector = 0; vector < vectors && member.exists(); ++vector) body(member, vector);
    }
  }

  /// Leaves the averages in sums_.
  void pool(const TokenGroup& group) {
    for (int64_t vector = 0; vector < vectors_; ++vector) {
      tops_[vector] = simd::broadcast(-INFINITY);
      weights_[vector] = sums_[vector] = F32{};
    }
    for_each_member_vector(group, [&](const GroupMember& member, int64_t vector) {
      const F32 logits = logits_of(member, vector);
      tops_[vector] = logits > tops_[vector] ? logits : tops_[vector];
    });
    for_each_member_vector(group, [&](const GroupMember& member, int64_t vector) {
      const F32 weights = simd::exponential(logits_of(member, vector) - tops_[vector]);
      weights_[vector] += weights;
      sums_[vector] = simd::multiply_add(weights, vector_of(member.values, vector), sums_[vector]);
    });
    for (int64_t vector = 0; vector < vectors_; ++vector) sums_[vector] /= weights_[vector];
  }

  /// The first pass rounds the averages by storing them.
  void normalize(Floats averages, void* latent) const {
    const RowNorm norm = params_.norm;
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
  F32 tops_[kMaxCompressorColumns / kLanes];
  F32 weights_[kMaxCompressorColumns / kLanes];
  F32 sums_[kMaxCompressorColumns / kLanes];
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
  for_each_range(context, params.most_stored(), tokens_worth_a_thread, [&](int64_t first, int64_t last) {
    for (int64_t index = first; index < last; ++index) {
      store_token(params.stored_token(static_cast<int>(index)), params.width());
    }
  });
}

}  // namespace narrows
