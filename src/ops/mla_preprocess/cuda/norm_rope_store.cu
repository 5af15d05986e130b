// The norm_rope_store kernel, specialized for the passes before and after the down projection.
#include "cuda/launch.cuh"
#include "kernels/norm_rope_store/cuda/kernel.cuh"
#include "ops/mla_preprocess/params.h"

#include <algorithm>

namespace narrows {
namespace cuda {
namespace {

/// What the inputs of both projections have in common.
struct OperandSpec {
  template <class Fix>
  static NARROWS_INLINE void for_each_constant(NormRopeStoreParams& params, Fix fix) {
    fix(params.heads, 1);
    fix(params.rope.width, 0);
    fix(params.format.cache, CacheEncoding::kPlain);
    fix(params.format.rule.dtype, DType::kFloat32);
    fix(params.format.rule.round_up, false);
    fix(params.format.tile_stride, RowFormat::kTileBytes);
    fix(params.slots.data, nullptr);
  }
};

struct HiddenSpec {
  template <class Fix>
  static NARROWS_INLINE void for_each_constant(NormRopeStoreParams& params, Fix fix) {
    OperandSpec::for_each_constant(params, fix);
    fix(params.norm.weight.data, nullptr);
    fix(params.format.coded, params.columns);
  }
};

struct QuerySpec {
  template <class Fix>
  static NARROWS_INLINE void for_each_constant(NormRopeStoreParams& params, Fix fix) {
    OperandSpec::for_each_constant(params, fix);
    fix(params.norm.weight.dtype, DType::kFloat32);
    fix(params.norm.bias.dtype, DType::kFloat32);
    fix(params.norm.rounds, false);
    fix(params.format.float_dtype, params.input.dtype);
  }
};

struct LatentSpec {
  template <class Fix>
  static NARROWS_INLINE void for_each_constant(NormRopeStoreParams& params, Fix fix) {
    fix(params.heads, 1);
    fix(params.norm.weight.dtype, DType::kFloat32);
    fix(params.norm.bias.data, nullptr);
    fix(params.normalized, nullptr);
    fix(params.rope.width, 0);
    fix(params.format.float_dtype, params.input.dtype);
  }
};

struct RotaryKeySpec {
  template <class Fix>
  static NARROWS_INLINE void for_each_constant(NormRopeStoreParams& params, Fix fix) {
    fix(params.heads, 1);
    fix(params.norm.weight.data, nullptr);
    fix(params.rope.inverse, false);
    fix(params.format.coded, 0);
    fix(params.format.float_dtype, params.input.dtype);
  }
};

/// The fewest with which no architecture spills.
template <DType kType>
constexpr int kHiddenRegisters = kType == DType::kBFloat16&& kHasFp8 ? 48 : 56;

template <DType kType>
__global__ void __maxnreg__(kHiddenRegisters<kType>) quantize_hidden_kernel(const __grid_constant__ RowArgs args) {
  pdl_launch_dependents();
  run_row_cta<kType, HiddenSpec>(args, blockIdx.x);
}

/// Three passes in one launch. The CTAs of each follow those of the one before.
struct LowRankArgs {
  RowArgs query;
  RowArgs latent;
  RowArgs rotary_key;
};

template <DType kType>
__global__ void __maxnreg__(64) low_rank_kernel(const __grid_constant__ LowRankArgs args) {
  pdl_launch_dependents();
  int cta = blockIdx.x;
  if (cta < args.query.ctas) return run_row_cta<kType, QuerySpec>(args.query, cta);
  cta -= args.query.ctas;
  if (cta < args.latent.ctas) return run_row_cta<kType, LatentSpec>(args.latent, cta);
  run_row_cta<kType, RotaryKeySpec>(args.rotary_key, cta - args.latent.ctas);
}

}  // namespace
}  // namespace cuda

void quantize_hidden_cuda(const DeviceCall& call, const NormRopeStoreParams& params) {
  const int threads = cuda::row_cta_threads(params, call.gpu().sm_count);
  const cuda::RowArgs args = cuda::RowArgs::plan(params, threads);
  const bool is_bfloat16 = params.input.dtype == DType::kBFloat16;
  cuda::launch(
      is_bfloat16 ? cuda::quantize_hidden_kernel<DType::kBFloat16> : cuda::quantize_hidden_kernel<DType::kFloat16>,
      {.blocks = args.ctas, .threads = threads, .max_shared_carveout = true}, call.stream(), args);
}

void low_rank_cuda(const DeviceCall& call, const LowRankParams& params) {
  const int sm_count = call.gpu().sm_count;
  const int threads =
      std::max({cuda::row_cta_threads(params.query, sm_count), cuda::row_cta_threads(params.latent, sm_count),
                cuda::row_cta_threads(params.rotary_key, sm_count)});
  const cuda::LowRankArgs args = {cuda::RowArgs::plan(params.query, threads),
                                  cuda::RowArgs::plan(params.latent, threads),
                                  cuda::RowArgs::plan(params.rotary_key, threads)};
  const int64_t blocks = int64_t{args.query.ctas} + args.latent.ctas + args.rotary_key.ctas;
  const bool is_bfloat16 = params.query.input.dtype == DType::kBFloat16;
  cuda::launch(is_bfloat16 ? cuda::low_rank_kernel<DType::kBFloat16> : cuda::low_rank_kernel<DType::kFloat16>,
               {.blocks = blocks, .threads = threads, .max_shared_carveout = true}, call.stream(), args);
}

}  // namespace narrows
