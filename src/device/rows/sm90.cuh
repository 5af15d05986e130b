// A row job on the GPU. Each thread keeps one piece in registers from its load to its store.
//
// Eight neighbouring threads, an octet, hold 128 columns, which is the largest group. The octets of a warp take the
// same columns of different rows, so that only the last warps of a block run the rotation.
#pragma once

#include <bit>

#include "cuda/launch.cuh"
#include "cuda/sync.cuh"
#include "device/rows/piece.cuh"

namespace narrows::sm90 {

inline constexpr int kOctet = 8;
inline constexpr int kMaxRowThreads = RowJob::kMaxColumns / RowJob::kPiece;

/// A job, and its division among blocks.
struct RowWork {
  RowJob job;
  Divisor heads{1};
  int octets = 0;     // For each row.
  int row_shift = 0;  // A block has 2^row_shift rows.
  int blocks = 0;

  [[nodiscard]] static int threads_per_row(const RowJob& job) {
    return static_cast<int>(round_up(job.columns / RowJob::kPiece, kOctet));
  }

  /// Gives a block as many rows as `threads` can hold, which is at least one.
  [[nodiscard]] static RowWork plan(const RowJob& job, int threads) {
    const int shift = std::bit_width(static_cast<unsigned>(threads / threads_per_row(job))) - 1;
    return {job, Divisor(static_cast<int>(job.heads)), threads_per_row(job) / kOctet, shift,
            static_cast<int>(ceil_div(job.rows(), 1 << shift))};
  }
};

template <DType kType>
class RowThread {
 public:
  __device__ __forceinline__ RowThread(const RowWork& work, int block) : work_(work), job_(work.job) {
    const int octet = threadIdx.x / kOctet;
    number_ = (block << work.row_shift) + (octet & ((1 << work.row_shift) - 1));
    column_ = ((octet >> work.row_shift) * kOctet + threadIdx.x % kOctet) * RowJob::kPiece;
    active_ = number_ < static_cast<int>(job_.rows()) && column_ < static_cast<int>(job_.columns);
    token_ = work.heads.divide(number_);
    head_ = number_ - token_ * work.heads.value();
    input_ =
        static_cast<const uint8_t*>(job_.input.data) + (token_ * job_.token_stride + head_ * job_.head_stride) * kBytes;
  }

  /// Every thread of the block calls this, before it has waited for the previous kernel.
  __device__ __forceinline__ void run() {
    const int turned = column_ - static_cast<int>(job_.columns - job_.rotation.width);
    const bool turns = active_ && turned >= 0;
    if (turns && job_.rotation.cos.data != nullptr) {
      prefetch_to_l2(job_.rotation.cos.from(entry(turned)).data);
      prefetch_to_l2(job_.rotation.sin.from(entry(turned)).data);
    }
    if (active_ && number_ == 0 && job_.norm.weight.data != nullptr) {
      prefetch_to_l2(job_.norm.weight.from(column_).data);
      if (job_.norm.bias.data != nullptr) prefetch_to_l2(job_.norm.bias.from(column_).data);
    }
    cuda::wait_for_previous_kernel();

    const bool has_slots = job_.slots.numbers != nullptr;
    const int64_t slot = active_ && has_slots ? job_.slots[token_] : 0;
    Piece piece;
    if (active_) piece = load_input(column_);
    if (job_.norm.weight.data != nullptr) normalize(piece);
    if (turns) rotate(piece, turned);
    if (has_slots) active_ = active_ && job_.slots.holds(slot);
    store(piece, has_slots ? job_.slots.locate(slot) : RowSite{token_, head_});
  }

 private:
  using Eight = Values<cuda::kVector>;

  static constexpr int kBytes = cuda::FloatVector<kType>::kBytes;

  __device__ __forceinline__ Piece load_input(int column) const { return Piece::load<kType>(input_ + column * kBytes); }

  /// Combines a value of each thread in aligned runs of `lanes`.
  template <class Value, class Combine>
  static __device__ __forceinline__ Value across_lanes(Value value, int lanes, Combine combine) {
#pragma unroll
    for (int step = 1; step < kOctet; step *= 2) {
      if (step < lanes) value = combine(value, __shfl_xor_sync(cuda::kAllLanes, value, step));
    }
    return value;
  }

  /// The same for a whole row, in an order that depends only on its width. Once a kernel for each type of value.
  template <class Value, class Combine>
  __device__ __forceinline__ Value across_row(Value value, Combine combine) const {
    __shared__ Value by_octet[kMaxRowThreads / kOctet];
    value = across_lanes(value, kOctet, combine);
    if (work_.octets == 1) return value;
    by_octet[threadIdx.x / kOctet] = value;
    __syncthreads();
    const Value* own_row = by_octet + (number_ & ((1 << work_.row_shift) - 1));
    value = 0;
#pragma unroll 1
    for (int octet = threadIdx.x % kOctet; octet < work_.octets; octet += kOctet) {
      value = combine(value, own_row[octet << work_.row_shift]);
    }
    return across_lanes(value, kOctet, combine);
  }

  __device__ __forceinline__ void normalize(Piece& piece) {
    const int column = active_ ? column_ : 0;
    const Piece weight = Piece::load(job_.norm.weight.from(column));
    float sum = 0;
#pragma unroll
    for (const float value : piece.at) sum = fmaf(value, value, sum);
    factor_ = job_.norm.factor(across_row(sum, [](float a, float b) { return a + b; }), job_.columns);
    apply_norm(piece, weight, column);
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

  __device__ __forceinline__ void load_entries(int64_t first, Eight& cos, Eight& sin) const {
    if (job_.rotation.cos.data == nullptr) return cos.update([](float, int) { return 1.0F; });
    cos = Eight::load(job_.rotation.cos.from(first));
    sin = Eight::load(job_.rotation.sin.from(first));
  }

  __device__ __forceinline__ void rotate(Piece& piece, int turned) const {
    if (job_.rotation.pairing == Pairing::kAdjacent) {
      Eight cos, sin;
      load_entries(entry(turned), cos, sin);
      const Piece before = piece;
      piece.update([&](float value, int i) {
        return Rotation::turn(value, before.at[i ^ 1], cos.at[i / 2], job_.rotation.sign(i % 2) * sin.at[i / 2]);
      });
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
        const Piece pairs = load_input(column_ - turned + 2 * (first + turned - (second ? half() : 0)));
#pragma unroll
        for (int i = 0; i < cuda::kVector; ++i) {
          piece.at[first + i] = second ? pairs.at[2 * i + 1] : pairs.at[2 * i];
          other.at[i] = second ? pairs.at[2 * i] : pairs.at[2 * i + 1];
        }
      }
      Eight cos, sin;
      load_entries(entry(turned) + first, cos, sin);
#pragma unroll
      for (int i = 0; i < cuda::kVector; ++i) {
        piece.at[first + i] =
            Rotation::turn(piece.at[first + i], other.at[i], cos.at[i], job_.rotation.sign(second) * sin.at[i]);
      }
    }
  }

  __device__ __forceinline__ void store(const Piece& piece, RowSite place) const {
    const RowFormat& format = job_.format;
    const bool coded = active_ && column_ < static_cast<int>(format.coded);
    if (format.coded > 0) {
      const float scale =
          format.given == nullptr ? derive_scale(coded ? piece.largest() : 0, coded, place) : format.given[0];
      const float zero_point = format.given == nullptr ? 0 : format.given[1];
      if (coded) encode_piece(format.codes.at(place) + format.code_offset(column_), piece, scale, zero_point, format);
    }
    if (active_ && !coded) piece.store(format.floats.at(place) + format.float_offset(column_), format.float_dtype);
  }

  __device__ __forceinline__ float derive_scale(uint32_t largest, bool coded, RowSite place) const {
    const RowFormat& format = job_.format;
    const auto larger_of = [](uint32_t a, uint32_t b) { return max(a, b); };
    const int size = static_cast<int>(format.group_size);
    const bool one_group = size >= static_cast<int>(format.coded);
    largest = one_group ? across_row(largest, larger_of) : across_lanes(largest, size / RowJob::kPiece, larger_of);
    const float scale = format.derive_scale(largest);
    if (coded && (one_group ? column_ : column_ & (size - 1)) == 0) {
      format.write_scale(place, column_ >> (__ffs(size) - 1), scale);
    }
    return scale;
  }

  const RowWork& work_;
  const RowJob& job_;
  const uint8_t* input_;
  int number_;
  int token_;
  int head_;
  int column_;
  bool active_;
  float factor_ = 0;
};

}  // namespace narrows::sm90
