// Pooling and the norm on the GPU. A block first lists the members of its rows in shared memory, one for each thread.
// Then a thread takes a few columns of some members of one row at a time.
#pragma once

#include <algorithm>
#include <bit>

#include "cuda/convert.cuh"
#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/scan.cuh"
#include "cuda/shared_memory.cuh"
#include "cuda/sm90/cluster.cuh"
#include "cuda/sm90/mbarrier.cuh"
#include "cuda/warp.cuh"
#include "ops/compressor/kernels.h"
#include "ops/compressor/softmax.cuh"

namespace narrows::sm90 {

inline constexpr int kPoolThreads = kMaxHopperMembers;
inline constexpr int kMaxClusterBits = 3;

/// A thread loads `batch` members at once. A batch of 1 has no gate, and needs more columns to keep bytes in flight.
constexpr int pool_columns(int batch) { return batch == 1 ? RowJob::kPiece : kQuad; }

/// A thread's number is (row, slice, lane): slices divide a group's members, and lanes its columns, as do the blocks of
/// a cluster. Only `rounds` depends on the size of the call, so the order of each sum does not.
struct PoolShape {
  int batch = 1;
  int member_bits = 0;
  int lane_bits = 0;
  int slice_bits = 0;
  int cluster_bits = 0;
  int rounds = 1;

  static PoolShape of(const CompressorParams& params, int sm_count) {
    constexpr int kBlockBits = std::countr_zero<unsigned>(kPoolThreads);
    constexpr int kLeastLaneBits = 3;  // With these, a round has no more members than threads.
    constexpr int kMaxSliceBits = 5;
    constexpr int kMaxRounds = 2;
    constexpr int kBlocksWorthMoreRounds = 4;  // For each SM.
    const auto bits_for = [](int64_t count) { return static_cast<int>(std::bit_width<uint64_t>(count - 1)); };
    PoolShape shape{.batch = params.members() > 2 ? 4 : params.members(), .member_bits = bits_for(params.members())};
    const int row_bits = std::max(bits_for(params.columns / pool_columns(shape.batch)), kLeastLaneBits);
    const int slice_bits = std::min(bits_for(ceil_div(params.members(), shape.batch)), kMaxSliceBits);
    shape.cluster_bits = std::clamp(row_bits + slice_bits - kBlockBits, 0, kMaxClusterBits);
    shape.lane_bits = row_bits - shape.cluster_bits;
    shape.slice_bits = std::min(slice_bits, kBlockBits - shape.lane_bits);
    if (shape.cluster_bits == 0) {
      const int listed = kPoolThreads / (shape.rows_at_once() << shape.member_bits);
      const int64_t wanted = params.result_rows / (shape.rows_at_once() * kBlocksWorthMoreRounds * sm_count);
      shape.rounds = static_cast<int>(std::clamp<int64_t>(wanted, 1, std::min(listed, kMaxRounds)));
    }
    return shape;
  }

  [[nodiscard]] NARROWS_INLINE int rows_at_once() const { return kPoolThreads >> (lane_bits + slice_bits); }
  [[nodiscard]] NARROWS_INLINE int rows_per_block() const { return rows_at_once() * rounds; }
};

/// A GroupMember, in a form that shared memory can hold.
struct alignas(16) ListedMember {
  const void* values;
  const void* logits;
  const float* bias;
  DType dtype;
};

struct PoolShared {
  ListedMember members[kPoolThreads];
  cuda::BlockScan::Storage scan;
  int2 owners[kPoolThreads];  // For each row, its request and its place among that one's groups.
  float squares[kPoolThreads];
  uint4 cluster_squares[1 << kMaxClusterBits];
  uint64_t cluster_barrier;
  PartialAverage handed[kPoolThreads];  // Left off if there is one slice.

  static int bytes(const PoolShape& shape) { return sizeof(PoolShared) - (shape.slice_bits == 0 ? sizeof(handed) : 0); }
};

/// The state is float32, so members differ in type unless the input is too, which `kAllFloat32` promises.
template <int kBatch, int kColumns, bool kAllFloat32>
class PoolThread {
 public:
  __device__ __forceinline__ PoolThread(const CompressorParams& params, const PoolShape& shape, PoolShared& shared)
      : params_(params), shape_(shape), shared_(shared) {
    first_row_ = (blockIdx.x >> shape.cluster_bits) * shape.rows_per_block();
    column_ = ((rank() << shape.lane_bits) + lane()) * kRun;
  }

  /// Every thread of the block calls this, before it has waited for the previous kernel.
  __device__ __forceinline__ void run() const {
    prefetch();
    if (shape_.cluster_bits > 0) prepare_cluster();
    cuda::pdl_wait();
    // Only now, so that the next kernel may read this one's inputs before it waits.
    cuda::pdl_launch_dependents();

    list_members();
#pragma unroll 1
    for (int place = first_place(); place < shape_.rows_per_block(); place += shape_.rows_at_once()) {
      __syncthreads();
      finish_row(first_row_ + place, shared_.members + (place << shape_.member_bits));
    }
  }

 private:
  using Columns = Values<kColumns>;
  /// A thread's neighbouring columns. Without a gate it takes them in each half of a row, so that a warp's stores have
  /// no gaps.
  static constexpr int kRun = kBatch == 1 ? kColumns / 2 : kColumns;

  __device__ __forceinline__ int half_row() const { return static_cast<int>(params_.columns) / 2; }

  __device__ __forceinline__ PendingPiece load_runs(Floats row, int column) const {
    return PendingPiece(row.from(column), (half_row() - kRun) * static_cast<int>(float_bytes(row.dtype)));
  }

  __device__ __forceinline__ int rank() const { return blockIdx.x & ((1 << shape_.cluster_bits) - 1); }
  __device__ __forceinline__ int lane() const { return threadIdx.x & ((1 << shape_.lane_bits) - 1); }
  __device__ __forceinline__ int slice() const {
    return (threadIdx.x >> shape_.lane_bits) & ((1 << shape_.slice_bits) - 1);
  }
  __device__ __forceinline__ int first_place() const { return threadIdx.x >> (shape_.lane_bits + shape_.slice_bits); }
  __device__ __forceinline__ cuda::Mbarrier barrier() const { return {cuda::shared_address(&shared_.cluster_barrier)}; }

  __device__ __forceinline__ bool has_columns(int row) const {
    return row < static_cast<int>(params_.result_rows) &&
           column_ * (kColumns / kRun) < static_cast<int>(params_.columns);
  }

  /// A decode step is a chain of dependent loads, whose first links need not come from DRAM. Without a gate, a row of
  /// the result most likely comes from the same row of the input.
  __device__ __forceinline__ void prefetch() const {
#pragma unroll 1
    for (int place = first_place(); kBatch == 1 && place < shape_.rows_per_block(); place += shape_.rows_at_once()) {
      const int row = first_row_ + place;
      if (has_columns(row)) cuda::prefetch_to_l2(params_.kv.from(row * params_.kv_stride + 2 * column_).data);
    }
    if (first_row_ != 0) return;
    if (has_columns(0)) cuda::prefetch_to_l2(params_.norm.weight.from(column_ * (kColumns / kRun)).data);
    if (threadIdx.x >= params_.tokens.sequences) return;
    cuda::prefetch_to_l2(params_.tokens.starts + threadIdx.x + 1);
    cuda::prefetch_to_l2(params_.start_positions + threadIdx.x);
    if (kBatch > 1)
      cuda::prefetch_to_l2(params_.state.table + int64_t{threadIdx.x} * params_.state.table_width.value());
  }

  __device__ __forceinline__ void prepare_cluster() const {
    if (threadIdx.x == 0) {
      barrier().init(1);
      barrier().arrive_and_expect_tx(sizeof(uint4) << shape_.cluster_bits);
      cuda::fence_barrier_init();
    }
    cuda::cluster_sync();
  }

  /// Each block adds up the requests' groups as far as its own rows, which saves a kernel that would do so for all.
  __device__ __forceinline__ void find_owners(int requests) const {
    cuda::BlockScan scan(shared_.scan);
    const int64_t end_row = first_row_ + shape_.rows_per_block();
    shared_.owners[threadIdx.x] = {0, -1};
    int64_t before = 0;
    for (int first = 0; first < requests && before < end_row; first += kPoolThreads) {
      const int number = first + threadIdx.x;
      const int groups = number < requests ? params_.request(number).groups : 0;
      const cuda::PrefixSum sums = scan(groups);
      const int64_t own = before + sums.before;
#pragma unroll 1
      for (int64_t row = larger<int64_t>(own, first_row_); row < smaller(own + groups, end_row); ++row) {
        shared_.owners[row - first_row_] = {number, static_cast<int>(row - own)};
      }
      before += sums.total;
    }
    __syncthreads();
  }

  __device__ __forceinline__ void list_members() const {
    const int requests = static_cast<int>(params_.tokens.sequences);
    if (requests > 1) find_owners(requests);
    const int place = threadIdx.x >> shape_.member_bits;
    const int number = threadIdx.x - (place << shape_.member_bits);
    if (place >= shape_.rows_per_block()) return;
    const int row = first_row_ + place;
    const int2 owner = requests > 1 ? shared_.owners[place] : int2{0, row};
    const TokenGroup group = requests > 0 ? params_.group(params_.request(owner.x), owner.y) : TokenGroup{};
    const GroupMember member =
        group.is_padding() || number >= params_.members() ? GroupMember{} : params_.member(group, number);
    shared_.members[threadIdx.x] = {member.values.data, member.logits.data, member.bias, member.values.dtype};
    if (number == 0 && rank() == 0 && row < params_.result_rows) params_.write_indices(row, group);
  }

  __device__ __forceinline__ void finish_row(int row, const ListedMember* members) const {
    const bool active = has_columns(row);
    // A group's last token is always of this call.
    const bool is_group = members[params_.members() - 1].values != nullptr;
    const DType dtype = params_.norm.weight.dtype;
    Columns values, weight;
    if constexpr (kBatch == 1) {
      const PendingPiece pending = load_runs(params_.norm.weight, active ? column_ : 0);
      if (active && is_group) values = load_runs({members->values, members->dtype}, column_).widen(members->dtype);
      weight = pending.widen(dtype);
    } else {
      PartialAverage average = pool(members, active && is_group ? params_.members() : 0);
      PendingQuad pending;
      if (active) pending.load(params_.norm.weight.data, dtype, column_);
      if (shape_.slice_bits > 0) merge_slices(average);
      if (active && is_group) values = average.result();
      weight = pending.widen(dtype);
    }
    if (dtype == DType::kBFloat16) values.template round_to<DType::kBFloat16>();
    if (dtype == DType::kFloat16) values.template round_to<DType::kFloat16>();
    const float squares = sum_of_squares(values);
    if (!active || slice() != 0) return;
    const float factor = params_.norm.factor(squares, params_.columns);
    if (is_group) values.update([&](float value, int i) { return value * factor * weight.at[i]; });
    store(values, static_cast<uint8_t*>(params_.latent) + (row * params_.columns + column_) * float_bytes(dtype),
          dtype);
  }

  __device__ __forceinline__ void store(const Piece& piece, uint8_t* to, DType dtype) const {
    piece.template part<0, kRun>().store(to, dtype);
    piece.template part<kRun, kRun>().store(to + half_row() * float_bytes(dtype), dtype);
  }

  static __device__ __forceinline__ void store(const Quad& quad, uint8_t* to, DType dtype) {
    const auto pair = [&](int first) {
      return dtype == DType::kBFloat16 ? cuda::pack_pair<DType::kBFloat16>(quad.at[first], quad.at[first + 1])
                                       : cuda::pack_pair<DType::kFloat16>(quad.at[first], quad.at[first + 1]);
    };
    if (dtype == DType::kFloat32) {
      *reinterpret_cast<float4*>(to) = bits_as<float4>(quad);
    } else {
      *reinterpret_cast<uint2*>(to) = {pair(0), pair(2)};
    }
  }

  /// Read anew each time, which saves registers.
  static __device__ __forceinline__ DType type_of(const volatile ListedMember& member) {
    return kAllFloat32 ? DType::kFloat32 : member.dtype;
  }

  /// The list of a row is padded to a whole number of batches.
  __device__ __forceinline__ PartialAverage pool(const ListedMember* list, int count) const {
    PartialAverage average = PartialAverage::empty();
#pragma unroll 1
    for (const ListedMember* members = list + slice() * kBatch; members < list + count;
         members += kBatch << shape_.slice_bits) {
      PendingQuad pending_values[kBatch], pending_logits[kBatch], biases[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const ListedMember member = members[i];
        if (member.values == nullptr) {
          pending_logits[i].words = bits_as<uint4>(float4{-INFINITY, -INFINITY, -INFINITY, -INFINITY});
          continue;
        }
        pending_values[i].load(member.values, type_of(members[i]), column_);
        pending_logits[i].load(member.logits, type_of(members[i]), column_);
        if (member.bias != nullptr) biases[i].load(member.bias, DType::kFloat32, column_);
      }
      Quad values[kBatch], logits[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Quad bias = biases[i].widen(DType::kFloat32);
        const DType dtype = type_of(members[i]);
        values[i] = pending_values[i].widen(dtype);
        logits[i] = pending_logits[i].widen(dtype);
        logits[i].update([&](float logit, int column) { return logit + bias.at[column]; });
      }
      average.add(logits, values);
    }
    return average;
  }

  /// A tree that ends in slice 0. Each other slice hands its average on once, so no place is used twice.
  __device__ __forceinline__ void merge_slices(PartialAverage& average) const {
#pragma unroll 1
    for (int half = 1 << (shape_.slice_bits - 1); half > 0; half /= 2) {
      if (slice() >= half && slice() < 2 * half) shared_.handed[threadIdx.x] = average;
      __syncthreads();
      if (slice() < half) average.add(shared_.handed[threadIdx.x + (half << shape_.lane_bits)]);
    }
  }

  /// Of the whole row, for the threads of slice 0.
  __device__ __forceinline__ float sum_of_squares(const Columns& values) const {
    const int lanes = 1 << shape_.lane_bits;
    float sum = 0;
#pragma unroll
    for (const float value : values.at) sum = fmaf(value, value, sum);
#pragma unroll
    for (int step = 1; step < cuda::kWarpSize; step *= 2) {
      const float other = __shfl_xor_sync(cuda::kFullMask, sum, step);
      if (step < lanes) sum += other;
    }
    if (lanes > cuda::kWarpSize) {
      shared_.squares[threadIdx.x] = sum;
      __syncthreads();
      sum = 0;
#pragma unroll
      for (int first = 0; first < kPoolThreads; first += cuda::kWarpSize) {
        if (first < lanes) sum += shared_.squares[threadIdx.x - lane() + first];
      }
    }
    return shape_.cluster_bits == 0 || slice() != 0 ? sum : across_cluster(sum);
  }

  /// A cluster has one row. A block stays until it has heard from all, so none is sent to after it has left.
  __device__ __forceinline__ float across_cluster(float sum) const {
    const int blocks = 1 << shape_.cluster_bits;
    if (lane() < blocks) {
      cuda::st_async(cuda::map_shared_rank(cuda::shared_address(shared_.cluster_squares + rank()), lane()),
                     {float_bits(sum), 0, 0, 0}, {cuda::map_shared_rank(barrier().address, lane())});
    }
    barrier().wait(0);
    float total = 0;
#pragma unroll
    for (int block = 0; block < 1 << kMaxClusterBits; ++block) {
      if (block < blocks) total += bits_float(shared_.cluster_squares[block].x);
    }
    return total;
  }

  const CompressorParams& params_;
  const PoolShape& shape_;
  PoolShared& shared_;
  int first_row_;
  int column_;
};

}  // namespace narrows::sm90
