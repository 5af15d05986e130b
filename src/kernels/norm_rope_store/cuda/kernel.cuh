// norm_rope_store on the GPU. Each thread keeps one fragment in registers from its load to its store.
//
// A subwarp of eight threads holds 128 columns, which is the largest scale group. The four subwarps of a warp take the
// same columns of different rows, so that only the last warps of a CTA run RoPE and no warp diverges over it.
//
// Branching on every run-time option takes more instructions than the arithmetic. So a kernel is specialized by a Spec:
// a type whose `for_each_constant(params, fix)` calls fix(field, value) for each field that it takes as constant. The
// host uses that list to test whether a call matches, and the kernel uses it to constant-fold the fields.
#pragma once

#include <algorithm>
#include <bit>

#include "cuda/convert.cuh"
#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/warp.cuh"
#include "kernels/norm_rope_store/cuda/fragment.cuh"

namespace narrows::cuda {

inline constexpr int kSubwarpLanes = 8;
/// About as many CTAs as a GPU runs at once. Only those can start before the previous kernel ends.
inline constexpr int kEarlyCtas = 1024;
inline constexpr int kMaxRowThreads = NormRopeStoreParams::kMaxColumns / kFragmentColumns;

/// Rounded up to whole subwarps.
NARROWS_INLINE int threads_per_row(const NormRopeStoreParams& params) {
  return (static_cast<int>(params.columns) / kFragmentColumns + kSubwarpLanes - 1) & -kSubwarpLanes;
}

/// A CTA of four rows fills each warp with the same columns. With few rows, one row a CTA uses more SMs.
inline int row_cta_threads(const NormRopeStoreParams& params, int sm_count) {
  constexpr int kUsualThreads = 128;
  constexpr int kMaxForFourRows = 256;
  const int one_row = threads_per_row(params);
  if (params.rows() > sm_count && 4 * one_row <= kMaxForFourRows) return std::max(4 * one_row, kUsualThreads);
  return static_cast<int>(round_up(one_row, kWarpSize));
}

/// The kernel's argument: the parameters, and how rows map to CTAs.
struct RowArgs {
  NormRopeStoreParams params;
  FastDivmod heads{1};
  int row_shift = 0;  // A CTA has 2^row_shift rows.
  int ctas = 0;

  /// Gives a CTA as many rows as `threads` can hold, which is at least one.
  [[nodiscard]] static RowArgs plan(const NormRopeStoreParams& params, int threads) {
    const int shift = std::bit_width(static_cast<unsigned>(threads / threads_per_row(params))) - 1;
    return {params, FastDivmod(static_cast<int>(params.heads)), shift,
            static_cast<int>(ceil_div(params.rows(), 1 << shift))};
  }
};

template <DType kType>
class RowThread {
 public:
  /// `params` is `args.params` with the Spec's constants folded in.
  __device__ __forceinline__ RowThread(const RowArgs& args, const NormRopeStoreParams& params, int cta)
      : params_(params), row_shift_(args.row_shift) {
    const int subwarp = threadIdx.x / kSubwarpLanes;
    const int row = (cta << row_shift_) + row_in_cta();
    const int column = ((subwarp >> row_shift_) * kSubwarpLanes + threadIdx.x % kSubwarpLanes) * kFragmentColumns;
    active_ = row < static_cast<int>(params.rows()) && column < static_cast<int>(params.columns);
    // An idle thread reads the first fragment, so that no branch comes between the loads.
    row_ = active_ ? row : 0;
    column_ = active_ ? column : 0;
    token_ = params.heads == 1 ? row_ : args.heads.divide(row_);
    head_ = row_ - token_ * static_cast<int>(params.heads);
    input_ = static_cast<const uint8_t*>(params.row(token_, head_).data);
  }

  /// A CTA is `early` if it may start before the previous kernel has finished.
  __device__ __forceinline__ void run(bool early) {
    const int rope_column = column_ - static_cast<int>(params_.columns - params_.rope.width);
    const bool rotates = params_.rope.width > 0 && active_ && rope_column >= 0;
    const bool has_norm = params_.norm.weight.data != nullptr;
    const bool has_slots = params_.slots.data != nullptr;
    if (early) prefetch(rotates, rope_column);
    pdl_wait();

    const RawFragment input({input_ + column_ * kBytes, kType});
    RawFragment weight;
    RawSlot slot;
    if (has_norm) weight = RawFragment(params_.norm.weight.from(column_));
    if (has_slots) slot = RawSlot(params_.slots, token_);
    if (rotates && !early) prefetch_cos_sin(rope_column);
    Fragment fragment = input.to_float(kType);
    if (has_norm) normalize(fragment, weight);
    if (rotates) rotate(fragment, rope_column);
    if (has_slots) active_ = active_ && params_.slots.contains(slot.value(params_.slots));
    store(fragment,
          has_slots ? params_.slots.locate(active_ ? slot.value(params_.slots) : 0) : RowCoord{token_, head_});
  }

 private:
  static constexpr int kBytes = FloatVector<kType>::kBytes;

  __device__ __forceinline__ int row_in_cta() const { return threadIdx.x / kSubwarpLanes & ((1 << row_shift_) - 1); }

  /// Prefetches what the previous kernel has probably not written. After pdl_wait, these loads might queue behind the
  /// next GEMM's weight prefetch.
  __device__ __forceinline__ void prefetch(bool rotates, int rope_column) const {
    if (rotates) prefetch_cos_sin(rope_column);
    if (params_.slots.data != nullptr && active_ && column_ == 0)
      prefetch_to_l2(RawSlot::address(params_.slots, token_));
    if (params_.norm.weight.data == nullptr || !active_ || row_ > 0) return;
    prefetch_to_l2(params_.norm.weight.from(column_).data);
    if (params_.norm.bias.data != nullptr) prefetch_to_l2(params_.norm.bias.from(column_).data);
  }

  __device__ __forceinline__ void prefetch_cos_sin(int rope_column) const {
    if (head_ > 0) return;
    prefetch_to_l2(params_.rope.cos.from(entry(rope_column)).data);
    prefetch_to_l2(params_.rope.sin.from(entry(rope_column)).data);
  }

  /// Butterfly reduction over aligned groups of `lanes` threads, at most a subwarp.
  template <class Value, class Combine>
  static __device__ __forceinline__ Value reduce_lanes(Value value, int lanes, Combine combine) {
#pragma unroll
    for (int step = 1; step < kSubwarpLanes; step *= 2) {
      if (step < lanes) value = combine(value, __shfl_xor_sync(kFullMask, value, step));
    }
    return value;
  }

  /// Reduces over a whole row, in an order that depends only on its width. Its shared memory is not reused, so a kernel
  /// may call it only once for each type of value.
  template <class Value, class Combine>
  __device__ __forceinline__ Value reduce_row(Value value, Combine combine) const {
    __shared__ Value by_subwarp[kMaxRowThreads / kSubwarpLanes];
    value = reduce_lanes(value, kSubwarpLanes, combine);
    const int subwarps = threads_per_row(params_) / kSubwarpLanes;
    if (subwarps == 1) return value;
    by_subwarp[threadIdx.x / kSubwarpLanes] = value;
    __syncthreads();
    const auto of_subwarp = [&](int subwarp) { return by_subwarp[(subwarp << row_shift_) + row_in_cta()]; };
    const int lane = threadIdx.x % kSubwarpLanes;
    value = lane < subwarps ? of_subwarp(lane) : 0;
#pragma unroll
    for (int first = kSubwarpLanes; first < kMaxRowThreads / kSubwarpLanes; first += kSubwarpLanes) {
      if (first < subwarps) value = combine(value, first + lane < subwarps ? of_subwarp(first + lane) : 0);
    }
    return reduce_lanes(value, kSubwarpLanes, combine);
  }

  __device__ __forceinline__ void normalize(Fragment& fragment, const RawFragment& weight) {
    float acc[2] = {};
#pragma unroll
    for (int i = 0; i < kFragmentColumns; ++i) acc[i % 2] = fmaf(fragment.at[i], fragment.at[i], acc[i % 2]);
    const float sum = reduce_row(active_ ? acc[0] + acc[1] : 0, [](float a, float b) { return a + b; });
    factor_ = params_.norm.factor(sum, params_.columns);
    apply_norm(fragment, weight.to_float(params_.norm.weight.dtype), column_);
    if (active_ && params_.normalized != nullptr) {
      fragment.store<kType>(static_cast<uint8_t*>(params_.normalized) + (row_ * params_.columns + column_) * kBytes);
    }
  }

  template <class Columns>
  __device__ __forceinline__ void apply_norm(Columns& fragment, const Columns& weight, int column) const {
    fragment.update([&](float value, int i) { return value * factor_ * weight.at[i]; });
    if (params_.norm.bias.data != nullptr) {
      const Columns bias = Columns::load(params_.norm.bias.from(column));
      fragment.update([&](float value, int i) { return value + bias.at[i]; });
    }
    if (params_.norm.rounds) fragment.template round_to<kType>();
  }

  /// Reloads and normalizes another thread's columns, for NeoX-style RoPE. They hit L1, since that thread has just read
  /// them.
  __device__ __forceinline__ Vec8 reload(int column) const {
    Vec8 values = Vec8::load<kType>(input_ + column * kBytes);
    if (params_.norm.weight.data != nullptr) apply_norm(values, Vec8::load(params_.norm.weight.from(column)), column);
    return values;
  }

  __device__ __forceinline__ int half() const { return static_cast<int>(params_.rope.width) / 2; }

  /// The first table entry for the fragment that starts `rope_column` columns into the rotary part.
  __device__ __forceinline__ int64_t entry(int rope_column) const {
    const Rope& rope = params_.rope;
    const int neox_entry =
        rope_column < half() ? rope_column : rope_column - half() + static_cast<int>(rope.second_offset);
    return token_ * rope.stride + (rope.style == RopeStyle::kInterleaved ? rope_column / 2 : neox_entry);
  }

  __device__ __forceinline__ void rotate(Fragment& fragment, int rope_column) const {
    if (params_.rope.style == RopeStyle::kInterleaved) {
      const CosSin cos_sin(params_.rope, entry(rope_column));
      const Fragment before = fragment;
      fragment.update([&](float value, int i) { return cos_sin.rotate(i / 2, value, before.at[i ^ 1], i % 2 == 1); });
    } else {
      rotate_to_neox(fragment, rope_column);
    }
    fragment.round_to<kType>();
  }

  __device__ __forceinline__ void rotate_to_neox(Fragment& fragment, int rope_column) const {
    const bool second = rope_column >= half();
#pragma unroll
    for (int first = 0; first < kFragmentColumns; first += kVector) {
      Vec8 other;
      if (params_.rope.style == RopeStyle::kNeox) {
        other = reload(column_ + first + (second ? -half() : half()));
      } else {
        const int column = column_ - rope_column + 2 * (first + rope_column - (second ? half() : 0));
        const Fragment pairs = Fragment::load<kType>(input_ + column * kBytes);
#pragma unroll
        for (int i = 0; i < kVector; ++i) {
          fragment.at[first + i] = second ? pairs.at[2 * i + 1] : pairs.at[2 * i];
          other.at[i] = second ? pairs.at[2 * i] : pairs.at[2 * i + 1];
        }
      }
      const CosSin cos_sin(params_.rope, entry(rope_column) + first);
#pragma unroll
      for (int i = 0; i < kVector; ++i)
        fragment.at[first + i] = cos_sin.rotate(i, fragment.at[first + i], other.at[i], second);
    }
  }

  __device__ __forceinline__ void store(const Fragment& fragment, RowCoord coord) const {
    const RowFormat& format = params_.format;
    const bool coded = active_ && column_ < static_cast<int>(format.coded);
    // First, so that the encoder may overwrite the fragment's registers.
    if (active_ && !coded) fragment.store(format.floats.at(coord) + format.float_offset(column_), format.float_dtype);
    if (format.coded > 0) {
      const float scale =
          format.stores_scales() ? derive_scale(coded ? fragment.amax() : 0, coded, coord) : format.static_scale[0];
      const float zero_point = format.static_scale == nullptr || is_nan(scale) ? 0 : format.static_scale[1];
      uint8_t* codes = format.codes.at(coord) + format.code_offset(column_);
      if (kType == DType::kBFloat16 && params_.norm.rounds && format.cache == CacheEncoding::kV41Fp4) {
        if (coded)
          store_words(codes,
                      is_nan(scale) ? FragmentCodes<CodeType::kMxFp4>{} : encode_e2m1_via_half2(fragment, scale));
      } else if (coded) {
        encode_fragment(codes, fragment, scale, zero_point, format);
      }
    }
  }

  __device__ __forceinline__ float derive_scale(uint32_t group_amax, bool coded, RowCoord coord) const {
    const RowFormat& format = params_.format;
    const auto larger_of = [](uint32_t a, uint32_t b) { return max(a, b); };
    const int size = static_cast<int>(format.group_size);
    const bool one_group = size >= static_cast<int>(format.coded);
    group_amax =
        one_group ? reduce_row(group_amax, larger_of) : reduce_lanes(group_amax, size / kFragmentColumns, larger_of);
    const bool is_e4m3 = format.cache == CacheEncoding::kV41Fp4;
    const uint32_t code = e4m3_scale(group_amax);
    const float scale = is_e4m3 ? unpack_e4m3_pair(code).x : format.derive_scale(group_amax);
    if (coded && (one_group ? column_ : column_ & (size - 1)) == 0) {
      const int group = column_ >> (__ffs(size) - 1);
      if (is_e4m3) {
        format.scales.at(coord)[group] = code;
      } else {
        format.write_scale(coord, group, scale);
      }
    }
    return scale;
  }

  const NormRopeStoreParams& params_;
  int row_shift_;
  const uint8_t* input_;
  int row_;
  int token_;
  int head_;
  int column_;
  bool active_;
  float factor_ = 0;
};

/// A `fix` callback that tests whether every field has its value.
struct CompareField {
  bool& all_equal;

  template <class Field, class Value>
  NARROWS_INLINE void operator()(const Field& field, Value value) const {
    all_equal = all_equal && field == value;
  }
};

template <class Spec>
bool matches(NormRopeStoreParams& params) {
  bool all_equal = true;
  Spec::for_each_constant(params, CompareField{all_equal});
  return all_equal;
}

/// Every thread of the CTA calls this, before pdl_wait.
template <DType kType, class Spec>
__device__ __forceinline__ void run_row_cta(const RowArgs& args, int cta) {
  NormRopeStoreParams params = args.params;
  params.input.dtype = kType;
  Spec::for_each_constant(params, SetField());
  RowThread<kType>(args, params, cta).run(cta < kEarlyCtas);
}

}  // namespace narrows::cuda
