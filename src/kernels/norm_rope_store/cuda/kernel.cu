// The generic norm_rope_store kernel, and its specializations for the calls that models make. kernel.cuh explains the
// Spec types.
#include "cuda/launch.cuh"
#include "kernels/norm_rope_store/cuda/kernel.cuh"
#include "kernels/norm_rope_store/kernels.h"

namespace narrows {
namespace cuda {
namespace {

/// About as many threads as an SM's registers hold.
constexpr int kResidentThreads = 1280;

struct GenericSpec {
  template <class Fix>
  static NARROWS_INLINE void for_each_constant(NormRopeStoreParams&, Fix) {}
};

/// The options that `rope` and `write_cache` never use.
struct CacheOpSpec {
  template <class Fix>
  static NARROWS_INLINE void for_each_constant(NormRopeStoreParams& params, Fix fix) {
    fix(params.norm.bias.data, nullptr);
    fix(params.norm.rounds, true);
    fix(params.normalized, nullptr);
    fix(params.rope.cos.dtype, DType::kFloat32);
    fix(params.rope.sin.dtype, DType::kFloat32);
    fix(params.rope.second_offset, 0);
    fix(params.format.static_scale, nullptr);
    fix(params.format.through_float16, false);
    fix(params.format.float_dtype, DType::kBFloat16);
    fix(params.format.tile_stride, RowFormat::kTileBytes);
  }
};

struct RopeSpec {
  template <class Fix>
  static NARROWS_INLINE void for_each_constant(NormRopeStoreParams& params, Fix fix) {
    CacheOpSpec::for_each_constant(params, fix);
    fix(params.norm.weight.data, nullptr);
    fix(params.rope.style, RopeStyle::kInterleaved);
    fix(params.format.coded, 0);
    fix(params.slots.data, nullptr);
  }
};

template <int kColumns, int kCoded>
struct WriteCacheSpec {
  template <class Fix>
  static NARROWS_INLINE void for_each_constant(NormRopeStoreParams& params, Fix fix) {
    CacheOpSpec::for_each_constant(params, fix);
    fix(params.heads, 1);
    fix(params.columns, kColumns);
    fix(params.rope.inverse, false);
    fix(params.format.coded, kCoded);
  }
};

struct IndexKeySpec {
  template <class Fix>
  static NARROWS_INLINE void for_each_constant(NormRopeStoreParams& params, Fix fix) {
    WriteCacheSpec<128, 128>::for_each_constant(params, fix);
    fix(params.format.cache, CacheEncoding::kPlain);
  }
};

template <CacheEncoding kEncoding>
struct KvCacheSpec {
  template <class Fix>
  static NARROWS_INLINE void for_each_constant(NormRopeStoreParams& params, Fix fix) {
    constexpr CacheRecord kRecord = cache_record(kEncoding);
    WriteCacheSpec<kRecord.dims, kRecord.coded_dims>::for_each_constant(params, fix);
    for_each_encoding_field(params.format, kEncoding, fix);
  }
};

/// A bfloat16 norm weight and interleaved RoPE, as DeepSeek's models have.
template <class Spec>
struct DeepSeekSpec {
  template <class Fix>
  static NARROWS_INLINE void for_each_constant(NormRopeStoreParams& params, Fix fix) {
    Spec::for_each_constant(params, fix);
    fix(params.norm.weight.dtype, DType::kBFloat16);
    fix(params.rope.style, RopeStyle::kInterleaved);
  }
};

template <class Spec>
constexpr int kRegisters = std::is_same_v<Spec, GenericSpec> ? 80 : 64;
template <class Spec>
constexpr int kRegisters<DeepSeekSpec<Spec>> = 48;

template <DType kType, class Spec>
__global__ void __maxnreg__(kRegisters<Spec>) norm_rope_store_kernel(const __grid_constant__ RowArgs args) {
  pdl_launch_dependents();
  run_row_cta<kType, Spec>(args, blockIdx.x);
}

using RowKernel = void (*)(RowArgs);

/// The kernel of the first Spec that matches. The last one must match every call.
template <class Spec, class... Others>
RowKernel bfloat16_kernel(NormRopeStoreParams& params) {
  if constexpr (sizeof...(Others) > 0) {
    if (!matches<Spec>(params)) return bfloat16_kernel<Others...>(params);
  }
  return norm_rope_store_kernel<DType::kBFloat16, Spec>;
}

RowKernel choose_kernel(NormRopeStoreParams params) {
  if (params.input.dtype == DType::kFloat32) return norm_rope_store_kernel<DType::kFloat32, GenericSpec>;
  if (params.input.dtype == DType::kFloat16) return norm_rope_store_kernel<DType::kFloat16, GenericSpec>;
  using V32 = KvCacheSpec<CacheEncoding::kV32Fp8>;
  using V4 = KvCacheSpec<CacheEncoding::kV4Fp8>;
  using V41 = KvCacheSpec<CacheEncoding::kV41Fp8>;
  using Fp4 = KvCacheSpec<CacheEncoding::kV41Fp4>;
  return bfloat16_kernel<RopeSpec, DeepSeekSpec<IndexKeySpec>, IndexKeySpec, DeepSeekSpec<V32>, V32, DeepSeekSpec<V4>,
                         V4, DeepSeekSpec<V41>, V41, DeepSeekSpec<Fp4>, Fp4, WriteCacheSpec<512, 0>,
                         WriteCacheSpec<576, 0>, GenericSpec>(params);
}

}  // namespace
}  // namespace cuda

void norm_rope_store_cuda(const DeviceCall& call, const NormRopeStoreParams& params) {
  const int threads = cuda::row_cta_threads(params, call.gpu().sm_count);
  const cuda::RowArgs args = cuda::RowArgs::plan(params, threads);
  cuda::LaunchConfig config{args.ctas, threads};
  config.max_shared_carveout = config.blocks <= 4 * call.gpu().sm_count;
  config.blocks_per_sm = cuda::kResidentThreads / threads;
  cuda::launch(cuda::choose_kernel(params), config, call.stream(), args);
}

}  // namespace narrows
