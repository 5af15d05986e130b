// A row job on the GPU. Each thread keeps one piece in registers from its load to its store.
//
// Eight neighbouring threads, an octet, hold 128 columns, which is the largest group. The octets of a warp take the
// same columns of different rows, so that only the last warps of a block run the rotation.
//
// Asking a job about each of its options takes more instructions than its arithmetic. So a kernel can be compiled for
// what is Known of its jobs: a type whose `state(job, fact)` calls fact(field, value) for some fields.
#pragma once

#include <algorithm>
#include <bit>

#include "cuda/convert.cuh"
#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/warp.cuh"
#include "kernels/norm_rope_store/piece.cuh"

namespace narrows::sm90 {

inline constexpr int kOctet = 8;
/// About as many blocks as a GPU runs at once.
inline constexpr int kEarlyBlocks = 1024;
inline constexpr int kMaxRowThreads = RowJob::kMaxColumns / RowJob::kPiece;

/// Whole octets.
NARROWS_INLINE int threads_per_row(const RowJob& job) {
  return (static_cast<int>(job.columns) / RowJob::kPiece + kOctet - 1) & -kOctet;
}

/// Four rows fill a warp with the same columns. A few rows are better spread over many SMs.
inline int row_block_threads(const RowJob& job, int sm_count) {
  constexpr int kUsualThreads = 128;
  constexpr int kMaxForFourRows = 256;
  const int one_row = threads_per_row(job);
  if (job.rows() > sm_count && 4 * one_row <= kMaxForFourRows) return std::max(4 * one_row, kUsualThreads);
  return static_cast<int>(round_up(one_row, cuda::kWarpSize));
}

/// A job, and its division among blocks.
struct RowWork {
  RowJob job;
  FastDivmod heads{1};
  int row_shift = 0;  // A block has 2^row_shift rows.
  int blocks = 0;

  /// Gives a block as many rows as `threads` can hold, which is at least one.
  [[nodiscard]] static RowWork plan(const RowJob& job, int threads) {
    const int shift = std::bit_width(static_cast<unsigned>(threads / threads_per_row(job))) - 1;
    return {job, FastDivmod(static_cast<int>(job.heads)), shift, static_cast<int>(ceil_div(job.rows(), 1 << shift))};
  }
};

template <DType kType>
class RowThread {
 public:
  /// `job` equals that of `work`.
  __device__ __forceinline__ RowThread(const RowWork& work, const RowJob& job, int block)
      : job_(job), row_shift_(work.row_shift) {
    const int octet = threadIdx.x / kOctet;
    const int number = (block << row_shift_) + row_in_block();
    const int column = ((octet >> row_shift_) * kOctet + threadIdx.x % kOctet) * RowJob::kPiece;
    active_ = number < static_cast<int>(job.rows()) && column < static_cast<int>(job.columns);
    // A spare thread reads the first piece, so that no branch comes between the loads.
    number_ = active_ ? number : 0;
    column_ = active_ ? column : 0;
    token_ = job.heads == 1 ? number_ : work.heads.divide(number_);
    head_ = number_ - token_ * static_cast<int>(job.heads);
    input_ = static_cast<const uint8_t*>(job.row(token_, head_).data);
  }

  /// A block is `early` if it may start before the previous kernel has finished.
  __device__ __forceinline__ void run(bool early) {
    const int turned = column_ - static_cast<int>(job_.columns - job_.rotation.width);
    const bool turns = job_.rotation.width > 0 && active_ && turned >= 0;
    const bool has_norm = job_.norm.weight.data != nullptr;
    const bool has_slots = job_.slots.numbers != nullptr;
    if (early) prefetch(turns, turned);
    cuda::pdl_wait();

    const PendingPiece input({input_ + column_ * kBytes, kType});
    PendingPiece weight;
    PendingSlot slot;
    if (has_norm) weight = PendingPiece(job_.norm.weight.from(column_));
    if (has_slots) slot = PendingSlot(job_.slots, token_);
    if (turns && !early) prefetch_angles(turned);
    Piece piece = input.widen(kType);
    if (has_norm) normalize(piece, weight);
    if (turns) rotate(piece, turned);
    if (has_slots) active_ = active_ && job_.slots.holds(slot.widen(job_.slots));
    store(piece, has_slots ? job_.slots.locate(active_ ? slot.widen(job_.slots) : 0) : RowSite{token_, head_});
  }

 private:
  static constexpr int kBytes = cuda::FloatVector<kType>::kBytes;

  __device__ __forceinline__ int row_in_block() const { return threadIdx.x / kOctet & ((1 << row_shift_) - 1); }

  /// What the previous kernel has probably not written. Later, it might queue behind a product's weights.
  __device__ __forceinline__ void prefetch(bool turns, int turned) const {
    if (turns) prefetch_angles(turned);
    if (job_.slots.numbers != nullptr && active_ && column_ == 0)
      cuda::prefetch_to_l2(PendingSlot::address(job_.slots, token_));
    if (job_.norm.weight.data == nullptr || !active_ || number_ > 0) return;
    cuda::prefetch_to_l2(job_.norm.weight.from(column_).data);
    if (job_.norm.bias.data != nullptr) cuda::prefetch_to_l2(job_.norm.bias.from(column_).data);
  }

  __device__ __forceinline__ void prefetch_angles(int turned) const {
    if (head_ > 0) return;
    cuda::prefetch_to_l2(job_.rotation.cos.from(entry(turned)).data);
    cuda::prefetch_to_l2(job_.rotation.sin.from(entry(turned)).data);
  }

  /// Combines a value of each thread in aligned runs of `lanes`.
  template <class Value, class Combine>
  static __device__ __forceinline__ Value across_lanes(Value value, int lanes, Combine combine) {
#pragma unroll
    for (int step = 1; step < kOctet; step *= 2) {
      if (step < lanes) value = combine(value, __shfl_xor_sync(cuda::kFullMask, value, step));
    }
    return value;
  }

  /// The same for a whole row, in an order that depends only on its width. Once a kernel for each type of value.
  template <class Value, class Combine>
  __device__ __forceinline__ Value across_row(Value value, Combine combine) const {
    __shared__ Value by_octet[kMaxRowThreads / kOctet];
    value = across_lanes(value, kOctet, combine);
    const int octets = threads_per_row(job_) / kOctet;
    if (octets == 1) return value;
    by_octet[threadIdx.x / kOctet] = value;
    __syncthreads();
    const auto of_octet = [&](int octet) { return by_octet[(octet << row_shift_) + row_in_block()]; };
    const int lane = threadIdx.x % kOctet;
    value = lane < octets ? of_octet(lane) : 0;
#pragma unroll
    for (int first = kOctet; first < kMaxRowThreads / kOctet; first += kOctet) {
      if (first < octets) value = combine(value, first + lane < octets ? of_octet(first + lane) : 0);
    }
    return across_lanes(value, kOctet, combine);
  }

  __device__ __forceinline__ void normalize(Piece& piece, const PendingPiece& weight) {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < RowJob::kPiece; ++i) sums[i % 2] = fmaf(piece.at[i], piece.at[i], sums[i % 2]);
    const float sum = across_row(active_ ? sums[0] + sums[1] : 0, [](float a, float b) { return a + b; });
    factor_ = job_.norm.factor(sum, job_.columns);
    apply_norm(piece, weight.widen(job_.norm.weight.dtype), column_);
    if (active_ && job_.normalized != nullptr) {
      piece.store<kType>(static_cast<uint8_t*>(job_.normalized) + (number_ * job_.columns + column_) * kBytes);
    }
  }

  template <class Columns>
  __device__ __forceinline__ void apply_norm(Columns& piece, const Columns& weight, int column) const {
    piece.update([&](float value, int i) { return value * factor_ * weight.at[i]; });
    if (job_.norm.bias.data != nullptr) {
      const Columns bias = Columns::load(job_.norm.bias.from(column));
      piece.update([&](float value, int i) { return value + bias.at[i]; });
    }
    if (job_.norm.rounds) piece.template round_to<kType>();
  }

  /// Another thread's columns as they are before the rotation. They come from L1, since that thread has just read them.
  __device__ __forceinline__ Eight reload(int column) const {
    Eight values = Eight::load<kType>(input_ + column * kBytes);
    if (job_.norm.weight.data != nullptr) apply_norm(values, Eight::load(job_.norm.weight.from(column)), column);
    return values;
  }

  __device__ __forceinline__ int half() const { return static_cast<int>(job_.rotation.width) / 2; }

  /// The first entry of the tables for the piece that starts `turned` columns into the rotation.
  __device__ __forceinline__ int64_t entry(int turned) const {
    const Rotation& rotation = job_.rotation;
    const int in_halves = turned < half() ? turned : turned - half() + static_cast<int>(rotation.second_entries);
    return token_ * rotation.stride + (rotation.pairing == Pairing::kAdjacent ? turned / 2 : in_halves);
  }

  __device__ __forceinline__ void rotate(Piece& piece, int turned) const {
    if (job_.rotation.pairing == Pairing::kAdjacent) {
      const Angles angles(job_.rotation, entry(turned));
      const Piece before = piece;
      piece.update([&](float value, int i) { return angles.turn(i / 2, value, before.at[i ^ 1], i % 2 == 1); });
    } else {
      rotate_into_halves(piece, turned);
    }
    piece.round_to<kType>();
  }

  __device__ __forceinline__ void rotate_into_halves(Piece& piece, int turned) const {
    const bool second = turned >= half();
#pragma unroll
    for (int first = 0; first < RowJob::kPiece; first += cuda::kVector) {
      Eight other;
      if (job_.rotation.pairing == Pairing::kHalves) {
        other = reload(column_ + first + (second ? -half() : half()));
      } else {
        const int column = column_ - turned + 2 * (first + turned - (second ? half() : 0));
        const Piece pairs = Piece::load<kType>(input_ + column * kBytes);
#pragma unroll
        for (int i = 0; i < cuda::kVector; ++i) {
          piece.at[first + i] = second ? pairs.at[2 * i + 1] : pairs.at[2 * i];
          other.at[i] = second ? pairs.at[2 * i] : pairs.at[2 * i + 1];
        }
      }
      const Angles angles(job_.rotation, entry(turned) + first);
#pragma unroll
      for (int i = 0; i < cuda::kVector; ++i)
        piece.at[first + i] = angles.turn(i, piece.at[first + i], other.at[i], second);
    }
  }

  __device__ __forceinline__ void store(const Piece& piece, RowSite place) const {
    const RowFormat& format = job_.format;
    const bool coded = active_ && column_ < static_cast<int>(format.coded);
    if (format.coded > 0) {
      const float scale =
          format.given == nullptr ? derive_scale(coded ? piece.amax() : 0, coded, place) : format.given[0];
      const float zero_point = format.given == nullptr ? 0 : format.given[1];
      uint8_t* codes = format.codes.at(place) + format.code_offset(column_);
      if (kType == DType::kBFloat16 && job_.norm.rounds && format.cache == CacheEncoding::kV41Fp4) {
        if (coded) store_words(codes, is_nan(scale) ? PieceCodes<CodeType::kMxFp4>{} : encode_short_e2m1(piece, scale));
      } else if (coded) {
        encode_piece(codes, piece, scale, zero_point, format);
      }
    }
    if (active_ && !coded) piece.store(format.floats.at(place) + format.float_offset(column_), format.float_dtype);
  }

  __device__ __forceinline__ float derive_scale(uint32_t largest, bool coded, RowSite place) const {
    const RowFormat& format = job_.format;
    const auto larger_of = [](uint32_t a, uint32_t b) { return max(a, b); };
    const int size = static_cast<int>(format.group_size);
    const bool one_group = size >= static_cast<int>(format.coded);
    largest = one_group ? across_row(largest, larger_of) : across_lanes(largest, size / RowJob::kPiece, larger_of);
    const bool is_e4m3 = format.cache == CacheEncoding::kV41Fp4;
    const uint32_t code = e4m3_scale(largest);
    const float scale = is_e4m3 ? cuda::unpack_e4m3_pair(code).x : format.derive_scale(largest);
    if (coded && (one_group ? column_ : column_ & (size - 1)) == 0) {
      const int group = column_ >> (__ffs(size) - 1);
      if (is_e4m3) {
        format.scales.at(place)[group] = code;
      } else {
        format.write_scale(place, group, scale);
      }
    }
    return scale;
  }

  const RowJob& job_;
  int row_shift_;
  const uint8_t* input_;
  int number_;
  int token_;
  int head_;
  int column_;
  bool active_;
  float factor_ = 0;
};

struct CheckFact {
  bool& all_hold;

  template <class Field, class Value>
  NARROWS_INLINE void operator()(const Field& field, Value value) const {
    all_hold = all_hold && field == value;
  }
};

template <class Known>
bool holds(RowJob& job) {
  bool all_hold = true;
  Known::state(job, CheckFact{all_hold});
  return all_hold;
}

/// Every thread of the block calls this, before it has waited for the previous kernel.
template <DType kType, class Known>
__device__ __forceinline__ void run_row_block(const RowWork& work, int block) {
  RowJob job = work.job;
  job.input.dtype = kType;
  Known::state(job, AssumeFact());
  RowThread<kType>(work, job, block).run(block < kEarlyBlocks);
}

}  // namespace narrows::sm90
