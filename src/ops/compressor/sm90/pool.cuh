// Softmax pooling and RMSNorm on the GPU. A CTA first resolves the members of its output rows to addresses in shared
// memory, one member for each thread. Then each thread pools a few columns over some of one row's members. A large
// group is spread by columns over a cluster, whose CTAs exchange their sums of squares through distributed shared
// memory.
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
#include "ops/compressor/cuda/online_softmax.cuh"
#include "ops/compressor/params.h"

namespace narrows::sm90 {

using cuda::kVec4;
using cuda::OnlineSoftmax;
using cuda::RawVec4;
using cuda::Vec4;

inline constexpr int kPoolThreads = kMaxSm90Members;
inline constexpr int kMaxClusterBits = 3;

/// A thread loads `batch` members at once. A batch of 1 means that there is no gate, and needs more columns to keep
/// enough bytes in flight.
constexpr int pool_columns(int batch) { return batch == 1 ? kFragmentColumns : kVec4; }

/// threadIdx.x is (row, split, lane). Splits divide a group's members, while lanes and the CTAs of a cluster divide its
/// columns. Only `iterations`, the rows that each thread handles, depends on the batch size, so results are
/// batch-invariant.
struct PoolConfig {
  int batch = 1;
  int member_bits = 0;
  int lane_bits = 0;
  int split_bits = 0;
  int cluster_bits = 0;
  int iterations = 1;

  static PoolConfig of(const CompressorParams& params, int sm_count) {
    constexpr int kCtaBits = std::countr_zero<unsigned>(kPoolThreads);
    constexpr int kMinLaneBits = 3;  // So that an iteration has no more members than the CTA has threads.
    constexpr int kMaxSplitBits = 5;
    constexpr int kMaxIterations = 2;
    constexpr int kCtasWorthIterating = 4;  // For each SM.
    const auto bits_for = [](int64_t count) { return static_cast<int>(std::bit_width<uint64_t>(count - 1)); };
    PoolConfig config{.batch = params.members() > 2 ? 4 : params.members(), .member_bits = bits_for(params.members())};
    const int row_bits = std::max(bits_for(params.columns / pool_columns(config.batch)), kMinLaneBits);
    const int split_bits = std::min(bits_for(ceil_div(params.members(), config.batch)), kMaxSplitBits);
    config.cluster_bits = std::clamp(row_bits + split_bits - kCtaBits, 0, kMaxClusterBits);
    config.lane_bits = row_bits - config.cluster_bits;
    config.split_bits = std::min(split_bits, kCtaBits - config.lane_bits);
    if (config.cluster_bits == 0) {
      const int max_iterations = kPoolThreads / (config.rows_at_once() << config.member_bits);
      const int64_t wanted = params.result_rows / (config.rows_at_once() * kCtasWorthIterating * sm_count);
      config.iterations = static_cast<int>(std::clamp<int64_t>(wanted, 1, std::min(max_iterations, kMaxIterations)));
    }
    return config;
  }

  [[nodiscard]] NARROWS_INLINE int rows_at_once() const { return kPoolThreads >> (lane_bits + split_bits); }
  [[nodiscard]] NARROWS_INLINE int rows_per_cta() const { return rows_at_once() * iterations; }
};

/// A GroupMember, in a form that shared memory can hold.
struct alignas(16) MemberDescriptor {
  const void* values;
  const void* logits;
  const float* bias;
  DType dtype;
};

struct PoolShared {
  MemberDescriptor members[kPoolThreads];
  cuda::BlockScan::Storage scan;
  int2 owners[kPoolThreads];  // For each row: its request, and its ordinal among that request's groups.
  float squares[kPoolThreads];
  uint4 cluster_squares[1 << kMaxClusterBits];
  uint64_t cluster_barrier;
  OnlineSoftmax partials[kPoolThreads];  // Not allocated if there is only one split.

  static int bytes(const PoolConfig& config) {
    return sizeof(PoolShared) - (config.split_bits == 0 ? sizeof(partials) : 0);
  }
};

/// The state is float32, so a group's members differ in dtype unless the input is float32 too, which `kAllFloat32`
/// says.
template <int kBatch, int kColumns, bool kAllFloat32>
class PoolThread {
 public:
  __device__ __forceinline__ PoolThread(const CompressorParams& params, const PoolConfig& config, PoolShared& shared)
      : params_(params), config_(config), shared_(shared) {
    first_row_ = (blockIdx.x >> config.cluster_bits) * config.rows_per_cta();
    column_ = ((rank() << config.lane_bits) + lane()) * kRun;
  }

  /// Every thread of the CTA calls this, before pdl_wait.
  __device__ __forceinline__ void run() const {
    prefetch();
    if (config_.cluster_bits > 0) prepare_cluster();
    cuda::pdl_wait();
    // After the wait, so that store_kernel can read this kernel's inputs before its own wait.
    cuda::pdl_launch_dependents();

    describe_members();
#pragma unroll 1
    for (int local_row = first_local_row(); local_row < config_.rows_per_cta(); local_row += config_.rows_at_once()) {
      __syncthreads();
      finish_row(first_row_ + local_row, shared_.members + (local_row << config_.member_bits));
    }
  }

 private:
  using Columns = cuda::FloatArray<kColumns>;
  /// The consecutive columns that a thread holds. Without a gate it has one such run in each half of the row, so that a
  /// warp's stores coalesce.
  static constexpr int kRun = kBatch == 1 ? kColumns / 2 : kColumns;

  __device__ __forceinline__ int half_row() const { return static_cast<int>(params_.columns) / 2; }

  __device__ __forceinline__ cuda::RawFragment load_runs(Floats row, int column) const {
    return cuda::RawFragment(row.from(column), (half_row() - kRun) * static_cast<int>(float_bytes(row.dtype)));
  }

  __device__ __forceinline__ int rank() const { return blockIdx.x & ((1 << config_.cluster_bits) - 1); }
  __device__ __forceinline__ int lane() const { return threadIdx.x & ((1 << config_.lane_bits) - 1); }
  __device__ __forceinline__ int split() const {
    return (threadIdx.x >> config_.lane_bits) & ((1 << config_.split_bits) - 1);
  }
  __device__ __forceinline__ int first_local_row() const {
    return threadIdx.x >> (config_.lane_bits + config_.split_bits);
  }
  __device__ __forceinline__ cuda::Mbarrier barrier() const { return {cuda::shared_address(&shared_.cluster_barrier)}; }

  __device__ __forceinline__ bool has_columns(int row) const {
    return row < static_cast<int>(params_.result_rows) &&
           column_ * (kColumns / kRun) < static_cast<int>(params_.columns);
  }

  /// A decode step is a chain of dependent loads, so the first ones are prefetched to L2 before pdl_wait. Without a
  /// gate, an output row most likely comes from the same input row.
  __device__ __forceinline__ void prefetch() const {
#pragma unroll 1
    for (int local_row = first_local_row(); kBatch == 1 && local_row < config_.rows_per_cta();
         local_row += config_.rows_at_once()) {
      const int row = first_row_ + local_row;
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
      barrier().arrive_and_expect_tx(sizeof(uint4) << config_.cluster_bits);
      cuda::fence_barrier_init();
    }
    cuda::cluster_sync();
  }

  /// Each CTA computes the prefix sum of the requests' group counts up to its own rows, which saves a separate scan
  /// kernel.
  __device__ __forceinline__ void find_owners(int requests) const {
    cuda::BlockScan scan(shared_.scan);
    const int64_t end_row = first_row_ + config_.rows_per_cta();
    shared_.owners[threadIdx.x] = {0, -1};
    int64_t before = 0;
    for (int first = 0; first < requests && before < end_row; first += kPoolThreads) {
      const int index = first + threadIdx.x;
      const int groups = index < requests ? params_.request(index).groups : 0;
      const cuda::PrefixSum prefix = scan(groups);
      const int64_t own = before + prefix.before;
#pragma unroll 1
      for (int64_t row = larger<int64_t>(own, first_row_); row < smaller(own + groups, end_row); ++row) {
        shared_.owners[row - first_row_] = {index, static_cast<int>(row - own)};
      }
      before += prefix.total;
    }
    __syncthreads();
  }

  __device__ __forceinline__ void describe_members() const {
    const int requests = static_cast<int>(params_.tokens.sequences);
    if (requests > 1) find_owners(requests);
    const int local_row = threadIdx.x >> config_.member_bits;
    const int index = threadIdx.x - (local_row << config_.member_bits);
    if (local_row >= config_.rows_per_cta()) return;
    const int row = first_row_ + local_row;
    const int2 owner = requests > 1 ? shared_.owners[local_row] : int2{0, row};
    const TokenGroup group = requests > 0 ? params_.group(params_.request(owner.x), owner.y) : TokenGroup{};
    const GroupMember member =
        group.is_padding() || index >= params_.members() ? GroupMember{} : params_.member(group, index);
    shared_.members[threadIdx.x] = {member.values.data, member.logits.data, member.bias, member.values.dtype};
    if (index == 0 && rank() == 0 && row < params_.result_rows) params_.write_indices(row, group);
  }

  __device__ __forceinline__ void finish_row(int row, const MemberDescriptor* members) const {
    const bool active = has_columns(row);
    // A group's last token always comes from this call, so only padding lacks it.
    const bool is_group = members[params_.members() - 1].values != nullptr;
    const DType dtype = params_.norm.weight.dtype;
    Columns values, weight;
    if constexpr (kBatch == 1) {
      const cuda::RawFragment raw = load_runs(params_.norm.weight, active ? column_ : 0);
      if (active && is_group) values = load_runs({members->values, members->dtype}, column_).to_float(members->dtype);
      weight = raw.to_float(dtype);
    } else {
      OnlineSoftmax softmax = pool(members, active && is_group ? params_.members() : 0);
      RawVec4 raw;
      if (active) raw.load(params_.norm.weight.data, dtype, column_);
      if (config_.split_bits > 0) merge_splits(softmax);
      if (active && is_group) values = softmax.result();
      weight = raw.to_float(dtype);
    }
    if (dtype == DType::kBFloat16) values.template round_to<DType::kBFloat16>();
    if (dtype == DType::kFloat16) values.template round_to<DType::kFloat16>();
    const float squares = sum_of_squares(values);
    if (!active || split() != 0) return;
    const float factor = params_.norm.factor(squares, params_.columns);
    if (is_group) values.update([&](float value, int i) { return value * factor * weight.at[i]; });
    store(values, static_cast<uint8_t*>(params_.latent) + (row * params_.columns + column_) * float_bytes(dtype),
          dtype);
  }

  __device__ __forceinline__ void store(const cuda::Fragment& fragment, uint8_t* to, DType dtype) const {
    fragment.template part<0, kRun>().store(to, dtype);
    fragment.template part<kRun, kRun>().store(to + half_row() * float_bytes(dtype), dtype);
  }

  static __device__ __forceinline__ void store(const Vec4& vector, uint8_t* to, DType dtype) {
    const auto pair = [&](int first) {
      return dtype == DType::kBFloat16 ? cuda::pack_pair<DType::kBFloat16>(vector.at[first], vector.at[first + 1])
                                       : cuda::pack_pair<DType::kFloat16>(vector.at[first], vector.at[first + 1]);
    };
    if (dtype == DType::kFloat32) {
      *reinterpret_cast<float4*>(to) = bits_as<float4>(vector);
    } else {
      *reinterpret_cast<uint2*>(to) = {pair(0), pair(2)};
    }
  }

  /// Reloaded from shared memory each time, which saves registers.
  static __device__ __forceinline__ DType type_of(const volatile MemberDescriptor& member) {
    return kAllFloat32 ? DType::kFloat32 : member.dtype;
  }

  /// A row's descriptors are padded to a whole number of batches.
  __device__ __forceinline__ OnlineSoftmax pool(const MemberDescriptor* list, int count) const {
    OnlineSoftmax softmax = OnlineSoftmax::empty();
#pragma unroll 1
    for (const MemberDescriptor* members = list + split() * kBatch; members < list + count;
         members += kBatch << config_.split_bits) {
      RawVec4 raw_values[kBatch], raw_logits[kBatch], biases[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const MemberDescriptor member = members[i];
        if (member.values == nullptr) {
          raw_logits[i].words = bits_as<uint4>(float4{-INFINITY, -INFINITY, -INFINITY, -INFINITY});
          continue;
        }
        raw_values[i].load(member.values, type_of(members[i]), column_);
        raw_logits[i].load(member.logits, type_of(members[i]), column_);
        if (member.bias != nullptr) biases[i].load(member.bias, DType::kFloat32, column_);
      }
      Vec4 values[kBatch], logits[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Vec4 bias = biases[i].to_float(DType::kFloat32);
        const DType dtype = type_of(members[i]);
        values[i] = raw_values[i].to_float(dtype);
        logits[i] = raw_logits[i].to_float(dtype);
        logits[i].update([&](float logit, int column) { return logit + bias.at[column]; });
      }
      softmax.add(logits, values);
    }
    return softmax;
  }

  /// A tree reduction into split 0. Every other split writes its partial result once, so no entry is reused.
  __device__ __forceinline__ void merge_splits(OnlineSoftmax& softmax) const {
#pragma unroll 1
    for (int half = 1 << (config_.split_bits - 1); half > 0; half /= 2) {
      if (split() >= half && split() < 2 * half) shared_.partials[threadIdx.x] = softmax;
      __syncthreads();
      if (split() < half) softmax.add(shared_.partials[threadIdx.x + (half << config_.lane_bits)]);
    }
  }

  /// Over the whole row. Only the threads of split 0 get the result.
  __device__ __forceinline__ float sum_of_squares(const Columns& values) const {
    const int lanes = 1 << config_.lane_bits;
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
    return config_.cluster_bits == 0 || split() != 0 ? sum : sum_in_cluster(sum);
  }

  /// A cluster has one row. A CTA exits only after it has received from all the others, so none is written to after it
  /// has exited.
  __device__ __forceinline__ float sum_in_cluster(float sum) const {
    const int ctas = 1 << config_.cluster_bits;
    if (lane() < ctas) {
      cuda::st_async(cuda::map_shared_rank(cuda::shared_address(shared_.cluster_squares + rank()), lane()),
                     {float_bits(sum), 0, 0, 0}, {cuda::map_shared_rank(barrier().address, lane())});
    }
    barrier().wait(0);
    float total = 0;
#pragma unroll
    for (int cta = 0; cta < 1 << kMaxClusterBits; ++cta) {
      if (cta < ctas) total += bits_float(shared_.cluster_squares[cta].x);
    }
    return total;
  }

  const CompressorParams& params_;
  const PoolConfig& config_;
  PoolShared& shared_;
  int first_row_;
  int column_;
};

}  // namespace narrows::sm90
