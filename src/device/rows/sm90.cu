#include "device/rows/sm90.cuh"

#include <algorithm>

#include "device/rows/run.h"

namespace narrows {
namespace sm90 {
namespace {

template <int kJobs>
struct RowBatch {
  RowWork works[kJobs];
};

/// The jobs' blocks follow each other.
template <DType kType, int kJobs>
__global__ void __maxnreg__(kJobs == 1 ? 64 : 80) rows_kernel(const __grid_constant__ RowBatch<kJobs> batch) {
  cuda::release_next_kernel();
  int block = blockIdx.x;
  int job = 0;
  for (; job < kJobs - 1 && block >= batch.works[job].blocks; ++job) block -= batch.works[job].blocks;
  RowThread<kType>(batch.works[job], block).run();
}

/// Four rows fill a warp with the same columns. A few rows are better spread over many SMs.
int choose_threads(const RowJob& job, int sm_count) {
  constexpr int kUsualThreads = 128;
  constexpr int kMostForFourRows = 256;
  const int one_row = RowWork::threads_per_row(job);
  if (job.rows() <= sm_count || 4 * one_row > kMostForFourRows) return one_row;
  return std::max(4 * one_row, kUsualThreads);
}

template <int kJobs>
void launch_batch(const DeviceCall& call, std::initializer_list<RowJob> jobs) {
  cuda::LaunchShape shape{.blocks = 0};
  for (const RowJob& job : jobs) shape.threads = std::max(shape.threads, choose_threads(job, call.gpu().sm_count));
  shape.threads = static_cast<int>(round_up(shape.threads, cuda::kWarpSize));
  RowBatch<kJobs> batch;
  std::ranges::transform(jobs, batch.works, [&](const RowJob& job) { return RowWork::plan(job, shape.threads); });
  for (const RowWork& work : batch.works) shape.blocks += work.blocks;
  shape.mostly_shared = shape.blocks <= 4 * call.gpu().sm_count;

  const DType dtype = jobs.begin()->input.dtype;
  auto kernel = dtype == DType::kBFloat16 ? rows_kernel<DType::kBFloat16, kJobs> : rows_kernel<DType::kFloat16, kJobs>;
  if constexpr (kJobs == 1) {
    if (dtype == DType::kFloat32) kernel = rows_kernel<DType::kFloat32, 1>;
  }
  cuda::launch(kernel, shape, call.stream(), batch);
}

}  // namespace
}  // namespace sm90

void run_rows_sm90(const DeviceCall& call, std::initializer_list<RowJob> jobs) {
  jobs.size() == 1 ? sm90::launch_batch<1>(call, jobs) : sm90::launch_batch<kMaxJobsAtOnce>(call, jobs);
}

}  // namespace narrows
