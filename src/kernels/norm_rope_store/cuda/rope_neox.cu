// NeoX-style RoPE with no norm and no quantization. A column's partner is half the rotary width away, so a thread takes
// eight columns from each half instead of one contiguous fragment. It then needs no other thread's values, and half as
// many table entries.
#include "cuda/float_types.h"
#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "kernels/norm_rope_store/cuda/fragment.cuh"
#include "kernels/norm_rope_store/kernels.h"

namespace narrows {
namespace {

constexpr int kThreads = 128;
constexpr int kCtasPerSm = 10;

struct RopeNeoxArgs {
  NormRopeStoreParams params;
  FastDivmod heads;
  FastDivmod threads_per_row;
  int threads;
};

template <DType kType>
__global__ void __launch_bounds__(kThreads, kCtasPerSm) rope_neox_kernel(const __grid_constant__ RopeNeoxArgs args) {
  constexpr int kBytes = cuda::FloatVector<kType>::kBytes;
  cuda::pdl_launch_dependents();
  const NormRopeStoreParams& params = args.params;
  const Rope& rope = params.rope;
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  if (thread >= args.threads) return;
  const int row = args.threads_per_row.divide(thread);
  const int token = args.heads.divide(row);
  const int head = row - token * args.heads.value();

  // The columns before the rotary part are copied, with the same split into two halves.
  const int unrotated = static_cast<int>(params.columns - rope.width);
  const int pair = (thread - row * args.threads_per_row.value()) * cuda::kVector - unrotated / 2;
  const bool rotates = pair >= 0;
  const int first = (rotates ? unrotated + pair : unrotated / 2 + pair) * kBytes;
  const int second = first + (rotates ? static_cast<int>(rope.width) : unrotated) / 2 * kBytes;
  const auto* from = static_cast<const uint8_t*>(params.input.data) +
                     (token * params.token_stride + head * params.head_stride) * kBytes;
  uint8_t* to = params.format.floats.at({token, head});
  const int64_t entry = token * rope.stride + (rotates ? pair : 0);
  const float* cos = static_cast<const float*>(rope.cos.data) + entry;
  const float* sin = static_cast<const float*>(rope.sin.data) + entry;
  if (head == 0) {
    // The tables are usually computed once, before the first layer, so they can be prefetched ahead of pdl_wait.
    cuda::prefetch_to_l2(cos);
    cuda::prefetch_to_l2(sin);
  }
  cuda::pdl_wait();

  auto low = cuda::Vec8::load<kType>(from + first);
  auto high = cuda::Vec8::load<kType>(from + second);
  const auto cosines = cuda::Vec8::load<DType::kFloat32>(cos);
  const auto sines = cuda::Vec8::load<DType::kFloat32>(sin);
#pragma unroll
  for (int i = 0; i < cuda::kVector; ++i) {
    const float a = low.at[i];
    const float b = high.at[i];
    low.at[i] = rotates ? Rope::rotate(a, b, cosines.at[i], rope.sign(false) * sines.at[i]) : a;
    high.at[i] = rotates ? Rope::rotate(b, a, cosines.at[i], rope.sign(true) * sines.at[i]) : b;
  }
  low.template store<kType>(to + first);
  high.template store<kType>(to + second);
}

}  // namespace

std::string_view rope_neox_cuda_unsupported_reason(const DeviceCall& call, const NormRopeStoreParams& params) {
  const Rope& rope = params.rope;
  const RowFormat& format = params.format;
  const bool rotates = rope.width > 0 && rope.style == RopeStyle::kNeox && rope.second_offset == 0 &&
                       rope.cos.data != nullptr && rope.cos.dtype == DType::kFloat32;
  const bool copies = params.norm.weight.data == nullptr && params.slots.data == nullptr && format.coded == 0 &&
                      format.float_dtype == params.input.dtype && format.tile_stride == RowFormat::kTileBytes;
  if (!rotates || !copies) return "it does only NeoX-style RoPE into a tensor, with no norm and no quantization";
  if (params.rows() * params.columns / kFragmentColumns > INT32_MAX / 2) return "the input is too large";
  return vector_kernel_unsupported_reason(call, params);
}

void rope_neox_cuda(const DeviceCall& call, const NormRopeStoreParams& params) {
  const auto per_row = static_cast<int>(params.columns / kFragmentColumns);
  const RopeNeoxArgs args{params, FastDivmod(static_cast<int>(params.heads)), FastDivmod(per_row),
                          static_cast<int>(params.rows()) * per_row};
  const cuda::LaunchConfig config{
      .blocks = ceil_div(args.threads, kThreads), .threads = kThreads, .blocks_per_sm = kCtasPerSm};
  cuda::with_float_type(params.input.dtype,
                        [&](auto type) { cuda::launch(rope_neox_kernel<type.value>, config, call.stream(), args); });
}

}  // namespace narrows
