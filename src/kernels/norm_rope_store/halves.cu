// A rotation in halves and nothing else. The partner of a column is half a rotation away, so a thread takes eight
// columns of each half in place of one piece, and then needs no other thread's and half as many angles.
#include "cuda/float_types.h"
#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "kernels/norm_rope_store/piece.cuh"
#include "kernels/norm_rope_store/run.h"

namespace narrows {
namespace {

constexpr int kThreads = 128;
constexpr int kBlocksPerSm = 10;

struct HalvesWork {
  RowJob job;
  FastDivmod heads;
  FastDivmod threads_per_row;
  int threads;
};

template <DType kType>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) halves_kernel(const __grid_constant__ HalvesWork work) {
  constexpr int kBytes = cuda::FloatVector<kType>::kBytes;
  cuda::pdl_launch_dependents();
  const RowJob& job = work.job;
  const Rotation& rotation = job.rotation;
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  if (thread >= work.threads) return;
  const int row = work.threads_per_row.divide(thread);
  const int token = work.heads.divide(row);
  const int head = row - token * work.heads.value();

  // The columns before the rotation are copied, also as two halves.
  const int plain = static_cast<int>(job.columns - rotation.width);
  const int pair = (thread - row * work.threads_per_row.value()) * cuda::kVector - plain / 2;
  const bool turns = pair >= 0;
  const int first = (turns ? plain + pair : plain / 2 + pair) * kBytes;
  const int second = first + (turns ? static_cast<int>(rotation.width) : plain) / 2 * kBytes;
  const auto* from =
      static_cast<const uint8_t*>(job.input.data) + (token * job.token_stride + head * job.head_stride) * kBytes;
  uint8_t* to = job.format.floats.at({token, head});
  const int64_t entry = token * rotation.stride + (turns ? pair : 0);
  const float* cos = static_cast<const float*>(rotation.cos.data) + entry;
  const float* sin = static_cast<const float*>(rotation.sin.data) + entry;
  if (head == 0) {
    // The angles were made before the first layer.
    cuda::prefetch_to_l2(cos);
    cuda::prefetch_to_l2(sin);
  }
  cuda::pdl_wait();

  auto low = sm90::Eight::load<kType>(from + first);
  auto high = sm90::Eight::load<kType>(from + second);
  const auto cosines = sm90::Eight::load<DType::kFloat32>(cos);
  const auto sines = sm90::Eight::load<DType::kFloat32>(sin);
#pragma unroll
  for (int i = 0; i < cuda::kVector; ++i) {
    const float a = low.at[i];
    const float b = high.at[i];
    low.at[i] = turns ? Rotation::turn(a, b, cosines.at[i], rotation.sign(false) * sines.at[i]) : a;
    high.at[i] = turns ? Rotation::turn(b, a, cosines.at[i], rotation.sign(true) * sines.at[i]) : b;
  }
  low.template store<kType>(to + first);
  high.template store<kType>(to + second);
}

}  // namespace

bool only_rotates_halves(const RowJob& job) {
  const Rotation& rotation = job.rotation;
  const RowFormat& format = job.format;
  const bool rotates = rotation.width > 0 && rotation.pairing == Pairing::kHalves && rotation.second_entries == 0 &&
                       rotation.cos.data != nullptr && rotation.cos.dtype == DType::kFloat32;
  const bool copies = job.norm.weight.data == nullptr && job.slots.numbers == nullptr && format.coded == 0 &&
                      format.float_dtype == job.input.dtype && format.tile_stride == RowFormat::kTileBytes;
  return rotates && copies && job.rows() * job.columns / RowJob::kPiece <= INT32_MAX / 2;
}

void rotate_halves_sm90(const DeviceCall& call, const RowJob& job) {
  const auto per_row = static_cast<int>(job.columns / RowJob::kPiece);
  const HalvesWork work{job, FastDivmod(static_cast<int>(job.heads)), FastDivmod(per_row),
                        static_cast<int>(job.rows()) * per_row};
  const cuda::LaunchConfig shape{
      .blocks = ceil_div(work.threads, kThreads), .threads = kThreads, .blocks_per_sm = kBlocksPerSm};
  cuda::with_float_type(job.input.dtype,
                        [&](auto type) { cuda::launch(halves_kernel<type.value>, shape, call.stream(), work); });
}

}  // namespace narrows
