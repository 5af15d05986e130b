// Softmax pooling and RMSNorm on the GPU. A CTA first resolves the members of its output rows to addresses in shared
// memory, one member for each thread. Then each thread pools a few columns over some of one row's members. A large
// group is cut by columns into slices, one for each of several CTAs. A policy, Slices, says how their sums of squares
// meet:
//
//   prepare(config, shared)            called by every thread of a sliced row's CTAs, before pdl_wait
//   kIsCluster                         if true, sum(config, shared, squares, lane) returns the whole row's sum
//   defer(squares, is_group)           otherwise, one thread leaves the CTA's sum to a kernel that normalizes the row
#pragma once

#include <algorithm>
#include <bit>

#include "cuda/convert.cuh"
#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/scan.cuh"
#include "cuda/warp.cuh"
#include "ops/compressor/cuda/online_softmax.cuh"
#include "ops/compressor/params.h"

namespace narrows::compressor {

using cuda::kVec4;
using cuda::OnlineSoftmax;
using cuda::RawVec4;
using cuda::Vec4;

inline constexpr int kPoolThreads = kMaxGpuMembers;
inline constexpr int kMaxSliceBits = 3;

/// A thread loads `batch` members at once. A batch of 1 means that there is no gate, and needs more columns to keep
/// enough bytes in flight.
constexpr int pool_columns(int batch) { return batch == 1 ? kFragmentColumns : kVec4; }

/// threadIdx.x is (row, split, lane). Splits divide a group's members, while lanes and slices divide its
/// columns. Only `iterations`, the rows that each thread handles, depends on the batch size, so results are
/// batch-invariant.
struct PoolConfig {
  int batch = 1;
  int member_bits = 0;
  int lane_bits = 0;
  int split_bits = 0;
  int slice_bits = 0;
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
    config.slice_bits = std::clamp(row_bits + split_bits - kCtaBits, 0, kMaxSliceBits);
    config.lane_bits = row_bits - config.slice_bits;
    config.split_bits = std::min(split_bits, kCtaBits - config.lane_bits);
    if (config.slice_bits == 0) {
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
  uint4 cluster_squares[1 << kMaxSliceBits];  // These two are for a cluster.
  uint64_t cluster_barrier;
  OnlineSoftmax partials[kPoolThreads];  // Not allocated if there is only one split.

  static int bytes(const PoolConfig& config) {
    return sizeof(PoolShared) - (config.split_bits == 0 ? sizeof(partials) : 0);
  }
};

/// The state is float32, so a group's members differ in dtype unless the input is float32 too, which `kAllFloat32`
/// says.
template <int kBatch, int kColumns, bool kAllFloat32, class Slices>
class PoolThread {
 public:
  __device__ __forceinline__ PoolThread(const CompressorParams& params, const PoolConfig& config, const Slices& slices,
                                        PoolShared& shared)
      : params_(params), config_(config), slices_(slices), shared_(shared) {
    first_row_ = (blockIdx.x >> config.slice_bits) * config.rows_per_cta();
    column_ = ((rank() << config.lane_bits) + lane()) * kRun;
  }

  /// Every thread of the CTA calls this, before pdl_wait.
  __device__ __forceinline__ void run() const {
    prefetch();
    if (config_.slice_bits > 0) slices_.prepare(config_, shared_);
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

  __device__ __forceinline__ int rank() const { return blockIdx.x & ((1 << config_.slice_bits) - 1); }
  __device__ __forceinline__ int lane() const { return threadIdx.x & ((1 << config_.lane_bits) - 1); }
  __device__ __forceinline__ int split() const {
    return (threadIdx.x >> config_.lane_bits) & ((1 << config_.split_bits) - 1);
  }
  __device__ __forceinline__ int first_local_row() const {
    return threadIdx.x >> (config_.lane_bits + config_.split_bits);
  }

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
    float squares = sum_of_squares(values);
    if (split() != 0) return;
    const bool is_sliced = config_.slice_bits > 0;
    if constexpr (Slices::kIsCluster) {
      if (is_sliced) squares = slices_.sum(config_, shared_, squares, lane());
    } else {
      if (is_sliced && lane() == 0) slices_.defer(squares, is_group);
    }
    if (!active) return;
    const float factor = params_.norm.factor(squares, params_.columns);
    if (is_group && (Slices::kIsCluster || !is_sliced))
      values.update([&](float value, int i) { return value * factor * weight.at[i]; });
    store(values, static_cast<uint8_t*>(params_.latent) + (row * params_.columns + column_) * float_bytes(dtype),
          dtype);
  }

  __device__ __forceinline__ void store(const cuda::Fragment& fragment, uint8_t* to, DType dtype) const {
    fragment.template part<0, kRun>().store(to, dtype);
    fragment.template part<kRun, kRun>().store(to + half_row() * float_bytes(dtype), dtype);
  }

  static __device__ __forceinline__ void store(const Vec4& vector, uint8_t* to, DType dtype) {
    cuda::store_vec4(vector, to, dtype);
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

  /// Over the CTA's columns. Only the threads of split 0 get the result.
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
    return sum;
  }

  const CompressorParams& params_;
  const PoolConfig& config_;
  const Slices& slices_;
  PoolShared& shared_;
  int first_row_;
  int column_;
};

/// As many as the registers allow on every architecture that the policy is compiled for.
template <int kBatch, class Slices>
constexpr int kPoolCtasPerSm = kBatch == 4 || !Slices::kIsCluster ? 3 : 4;
template <int kBatch>
constexpr int kPoolColumns = pool_columns(kBatch);

template <int kBatch, bool kAllFloat32, class Slices>
__global__ void __launch_bounds__(kPoolThreads, kPoolCtasPerSm<kBatch, Slices>)
    pool_kernel(const __grid_constant__ CompressorParams params, const __grid_constant__ PoolConfig config,
                const Slices slices) {
  extern __shared__ uint4 shared[];
  PoolThread<kBatch, kPoolColumns<kBatch>, kAllFloat32, Slices>(params, config, slices,
                                                                *reinterpret_cast<PoolShared*>(shared))
      .run();
}

template <class Slices, int kBatch = 4>
void launch_pool(const DeviceCall& call, const CompressorParams& params, const PoolConfig& config,
                 const Slices& slices) {
  if constexpr (kBatch > 1) {
    if (config.batch < kBatch) return launch_pool<Slices, kBatch / 2>(call, params, config, slices);
  }
  cuda::launch(params.kv.dtype == DType::kFloat32 ? pool_kernel<kBatch, (kBatch > 1), Slices>
                                                  : pool_kernel<kBatch, false, Slices>,
               {.blocks = ceil_div(params.result_rows, config.rows_per_cta()) << config.slice_bits,
                .threads = kPoolThreads,
                .shared_bytes = PoolShared::bytes(config),
                .cluster_size = Slices::kIsCluster ? 1 << config.slice_bits : 1,
                .blocks_per_sm = kPoolCtasPerSm<kBatch, Slices>},
               call.stream(), params, config, slices);
}

/// Copies the call's tokens to the state. It must be the next launch after launch_pool.
void launch_store(const DeviceCall& call, const CompressorParams& params);

}  // namespace narrows::compressor
