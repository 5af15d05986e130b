#include "cuda/launch.cuh"
#include "kernels/norm_rope_store/sm90.cuh"
#include "ops/mla_preprocess/rows.h"

#include <algorithm>

namespace narrows {
namespace sm90 {
namespace {

/// The input of a projection.
struct OperandJob {
  template <class Fact>
  static NARROWS_INLINE void state(RowJob& job, Fact fact) {
    fact(job.heads, 1);
    fact(job.rotation.width, 0);
    fact(job.format.cache, CacheEncoding::kPlain);
    fact(job.format.rule.dtype, DType::kFloat32);
    fact(job.format.rule.round_up, false);
    fact(job.format.tile_stride, RowFormat::kTileBytes);
    fact(job.slots.numbers, nullptr);
  }
};

struct HiddenJob {
  template <class Fact>
  static NARROWS_INLINE void state(RowJob& job, Fact fact) {
    OperandJob::state(job, fact);
    fact(job.norm.weight.data, nullptr);
    fact(job.format.coded, job.columns);
  }
};

struct QueryJob {
  template <class Fact>
  static NARROWS_INLINE void state(RowJob& job, Fact fact) {
    OperandJob::state(job, fact);
    fact(job.norm.weight.dtype, DType::kFloat32);
    fact(job.norm.bias.dtype, DType::kFloat32);
    fact(job.norm.rounds, false);
    fact(job.format.float_dtype, job.input.dtype);
  }
};

struct LatentJob {
  template <class Fact>
  static NARROWS_INLINE void state(RowJob& job, Fact fact) {
    fact(job.heads, 1);
    fact(job.norm.weight.dtype, DType::kFloat32);
    fact(job.norm.bias.data, nullptr);
    fact(job.normalized, nullptr);
    fact(job.rotation.width, 0);
    fact(job.format.float_dtype, job.input.dtype);
  }
};

struct RotaryKeyJob {
  template <class Fact>
  static NARROWS_INLINE void state(RowJob& job, Fact fact) {
    fact(job.heads, 1);
    fact(job.norm.weight.data, nullptr);
    fact(job.rotation.inverse, false);
    fact(job.format.coded, 0);
    fact(job.format.float_dtype, job.input.dtype);
  }
};

template <DType kType>
__global__ void __maxnreg__(48) hidden_kernel(const __grid_constant__ RowWork work) {
  cuda::pdl_launch_dependents();
  run_row_block<kType, HiddenJob>(work, blockIdx.x);
}

/// The blocks of each follow those of the one before.
struct LowRankWork {
  RowWork query;
  RowWork latent;
  RowWork rotary_key;
};

template <DType kType>
__global__ void __maxnreg__(64) low_rank_kernel(const __grid_constant__ LowRankWork work) {
  cuda::pdl_launch_dependents();
  int block = blockIdx.x;
  if (block < work.query.blocks) return run_row_block<kType, QueryJob>(work.query, block);
  block -= work.query.blocks;
  if (block < work.latent.blocks) return run_row_block<kType, LatentJob>(work.latent, block);
  run_row_block<kType, RotaryKeyJob>(work.rotary_key, block - work.latent.blocks);
}

}  // namespace
}  // namespace sm90

void quantize_hidden_sm90(const DeviceCall& call, const RowJob& job) {
  const int threads = sm90::row_block_threads(job, call.gpu().sm_count);
  const sm90::RowWork work = sm90::RowWork::plan(job, threads);
  const bool is_bfloat16 = job.input.dtype == DType::kBFloat16;
  cuda::launch(is_bfloat16 ? sm90::hidden_kernel<DType::kBFloat16> : sm90::hidden_kernel<DType::kFloat16>,
               {.blocks = work.blocks, .threads = threads, .max_shared_carveout = true}, call.stream(), work);
}

void run_low_rank_sm90(const DeviceCall& call, const LowRankJobs& jobs) {
  const int sm_count = call.gpu().sm_count;
  const int threads =
      std::max({sm90::row_block_threads(jobs.query, sm_count), sm90::row_block_threads(jobs.latent, sm_count),
                sm90::row_block_threads(jobs.rotary_key, sm_count)});
  const sm90::LowRankWork work = {sm90::RowWork::plan(jobs.query, threads), sm90::RowWork::plan(jobs.latent, threads),
                                  sm90::RowWork::plan(jobs.rotary_key, threads)};
  const int64_t blocks = int64_t{work.query.blocks} + work.latent.blocks + work.rotary_key.blocks;
  const bool is_bfloat16 = jobs.query.input.dtype == DType::kBFloat16;
  cuda::launch(is_bfloat16 ? sm90::low_rank_kernel<DType::kBFloat16> : sm90::low_rank_kernel<DType::kFloat16>,
               {.blocks = blocks, .threads = threads, .max_shared_carveout = true}, call.stream(), work);
}

}  // namespace narrows
