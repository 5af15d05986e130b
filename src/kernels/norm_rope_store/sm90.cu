// The kernel of any row job, and its copies for the jobs that models repeat.
#include "cuda/launch.cuh"
#include "kernels/norm_rope_store/run.h"
#include "kernels/norm_rope_store/sm90.cuh"

namespace narrows {
namespace sm90 {
namespace {

/// About what the registers of an SM allow.
constexpr int kResidentThreads = 1280;

struct AnyJob {
  template <class Fact>
  static NARROWS_INLINE void state(RowJob&, Fact) {}
};

/// What the operators on caches never ask for.
struct PlainJob {
  template <class Fact>
  static NARROWS_INLINE void state(RowJob& job, Fact fact) {
    fact(job.norm.bias.data, nullptr);
    fact(job.norm.rounds, true);
    fact(job.normalized, nullptr);
    fact(job.rotation.cos.dtype, DType::kFloat32);
    fact(job.rotation.sin.dtype, DType::kFloat32);
    fact(job.rotation.second_entries, 0);
    fact(job.format.given, nullptr);
    fact(job.format.through_float16, false);
    fact(job.format.float_dtype, DType::kBFloat16);
    fact(job.format.tile_stride, RowFormat::kTileBytes);
  }
};

struct RopeJob {
  template <class Fact>
  static NARROWS_INLINE void state(RowJob& job, Fact fact) {
    PlainJob::state(job, fact);
    fact(job.norm.weight.data, nullptr);
    fact(job.rotation.pairing, Pairing::kAdjacent);
    fact(job.format.coded, 0);
    fact(job.slots.numbers, nullptr);
  }
};

template <int kColumns, int kCoded>
struct CacheJob {
  template <class Fact>
  static NARROWS_INLINE void state(RowJob& job, Fact fact) {
    PlainJob::state(job, fact);
    fact(job.heads, 1);
    fact(job.columns, kColumns);
    fact(job.rotation.inverse, false);
    fact(job.format.coded, kCoded);
  }
};

struct IndexKeyJob {
  template <class Fact>
  static NARROWS_INLINE void state(RowJob& job, Fact fact) {
    CacheJob<128, 128>::state(job, fact);
    fact(job.format.cache, CacheEncoding::kPlain);
  }
};

template <CacheEncoding kEncoding>
struct AttentionCacheJob {
  template <class Fact>
  static NARROWS_INLINE void state(RowJob& job, Fact fact) {
    constexpr CacheRecord kRecord = cache_record(kEncoding);
    CacheJob<kRecord.dims, kRecord.coded_dims>::state(job, fact);
    state_encoding(job.format, kEncoding, fact);
  }
};

/// As DeepSeek's models call it.
template <class Known>
struct UsualJob {
  template <class Fact>
  static NARROWS_INLINE void state(RowJob& job, Fact fact) {
    Known::state(job, fact);
    fact(job.norm.weight.dtype, DType::kBFloat16);
    fact(job.rotation.pairing, Pairing::kAdjacent);
  }
};

template <class Known>
constexpr int kRegisters = std::is_same_v<Known, AnyJob> ? 80 : 64;
template <class Known>
constexpr int kRegisters<UsualJob<Known>> = 48;

template <DType kType, class Known>
__global__ void __maxnreg__(kRegisters<Known>) rows_kernel(const __grid_constant__ RowWork work) {
  cuda::pdl_launch_dependents();
  run_row_block<kType, Known>(work, blockIdx.x);
}

using RowKernel = void (*)(RowWork);

/// The copy for the first of these that holds.
template <class Known, class... Others>
RowKernel bfloat16_kernel(RowJob& job) {
  if constexpr (sizeof...(Others) > 0) {
    if (!holds<Known>(job)) return bfloat16_kernel<Others...>(job);
  }
  return rows_kernel<DType::kBFloat16, Known>;
}

RowKernel choose_kernel(RowJob job) {
  if (job.input.dtype == DType::kFloat32) return rows_kernel<DType::kFloat32, AnyJob>;
  if (job.input.dtype == DType::kFloat16) return rows_kernel<DType::kFloat16, AnyJob>;
  using V32 = AttentionCacheJob<CacheEncoding::kV32Fp8>;
  using V4 = AttentionCacheJob<CacheEncoding::kV4Fp8>;
  using V41 = AttentionCacheJob<CacheEncoding::kV41Fp8>;
  using Fp4 = AttentionCacheJob<CacheEncoding::kV41Fp4>;
  return bfloat16_kernel<RopeJob, UsualJob<IndexKeyJob>, IndexKeyJob, UsualJob<V32>, V32, UsualJob<V4>, V4,
                         UsualJob<V41>, V41, UsualJob<Fp4>, Fp4, CacheJob<512, 0>, CacheJob<576, 0>, AnyJob>(job);
}

}  // namespace
}  // namespace sm90

void run_rows_sm90(const DeviceCall& call, const RowJob& job) {
  if (only_rotates_halves(job)) return rotate_halves_sm90(call, job);
  const int threads = sm90::row_block_threads(job, call.gpu().sm_count);
  const sm90::RowWork work = sm90::RowWork::plan(job, threads);
  cuda::LaunchConfig shape{work.blocks, threads};
  shape.max_shared_carveout = shape.blocks <= 4 * call.gpu().sm_count;
  shape.blocks_per_sm = sm90::kResidentThreads / threads;
  cuda::launch(sm90::choose_kernel(job), shape, call.stream(), work);
}

}  // namespace narrows
