// What bounds a GPU's random reads of pinned host memory: the link, or the translation of addresses.
// It needs 8 GiB of host memory. See docs/ops/engram.md.
#include <cuda.h>
#include <cuda_runtime.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <random>
#include <source_location>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

constexpr size_t kKiB = 1024;
constexpr size_t kMiB = kKiB * kKiB;
constexpr size_t kTableBytes = 8192 * kMiB;
constexpr size_t kRowBytes = 256;
/// Those of 8192 tokens of DeepSeek V4.1.
constexpr int kRows = 196608;
constexpr int kRounds = 3;

void check(int status, std::source_location place = std::source_location::current()) {
  if (status != 0)
    throw std::runtime_error("error " + std::to_string(status) + " in line " + std::to_string(place.line()));
}

/// A thread for each 16 bytes.
__global__ void gather(const uint4* table, const size_t* rows, int pieces, uint4* out) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  out[index] = table[rows[index / pieces] * (kRowBytes / sizeof(uint4)) + index % pieces];
}

/// Each result is the nanoseconds for a row, as the median of some rounds that read different ones.
class Reader {
 public:
  Reader() {
    check(cudaMalloc(&rows_, kRows * sizeof(size_t)));
    check(cudaMalloc(&out_, kRows * kRowBytes));
    check(cudaEventCreate(&start_));
    check(cudaEventCreate(&end_));
  }

  /// The first `bytes` of random rows among the table's first `span` bytes.
  double by_kernel(const void* table, size_t span, int bytes = kRowBytes, bool sorted = false) {
    std::vector<size_t> rows(kRows);
    const int pieces = bytes / sizeof(uint4);
    return median([&] {
      std::ranges::generate(rows, [&] { return random_() % (span / kRowBytes); });
      if (sorted) std::ranges::sort(rows);
      check(cudaMemcpy(rows_, rows.data(), kRows * sizeof(size_t), cudaMemcpyHostToDevice));
      check(cudaEventRecord(start_));
      gather<<<kRows * pieces / 256, 256>>>(static_cast<const uint4*>(table), rows_, pieces, out_);
    });
  }

  double by_copy_engine(const void* table, size_t stride) {
    const size_t rows = std::min<size_t>(kRows, kTableBytes / stride);
    return median([&] {
             check(cudaEventRecord(start_));
             check(cudaMemcpy2DAsync(out_, kRowBytes, table, stride, kRowBytes, rows, cudaMemcpyHostToDevice));
           }) *
           kRows / rows;
  }

 private:
  template <class Start>
  double median(Start start) {
    float milliseconds[kRounds];
    for (int round = 0; round < kRounds; ++round) {
      start();
      check(cudaEventRecord(end_));
      check(cudaEventSynchronize(end_));
      check(cudaEventElapsedTime(&milliseconds[round], start_, end_));
    }
    std::ranges::sort(milliseconds);
    return milliseconds[kRounds / 2] * 1e6 / kRows;
  }

  std::mt19937_64 random_;
  size_t* rows_;
  uint4* out_;
  cudaEvent_t start_;
  cudaEvent_t end_;
};

void measure_registered(Reader& reader) {
  void* table = mmap(nullptr, kTableBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  check(table == MAP_FAILED);
  check(madvise(table, kTableBytes, MADV_HUGEPAGE));
  check(cudaHostRegister(table, kTableBytes, cudaHostRegisterDefault));
  for (const size_t span : {512, 768, 1024, 2048, 8192}) {
    printf("%5.1f  random rows of %zu MiB of registered huge pages\n", reader.by_kernel(table, span * kMiB), span);
  }
  printf("%5.1f  only 32 bytes of each\n", reader.by_kernel(table, kTableBytes, 32));
  printf("%5.1f  the rows in rising order\n", reader.by_kernel(table, kTableBytes, kRowBytes, true));
  for (const size_t stride : {4, 16, 32, 64, 128}) {
    printf("%5.1f  by the copy engine, %zu KiB apart\n", reader.by_copy_engine(table, stride * kKiB), stride);
  }
  check(cudaHostUnregister(table));
  check(munmap(table, kTableBytes));
}

void measure_allocated(Reader& reader) {
  void* table = nullptr;
  check(cudaHostAlloc(&table, kTableBytes, cudaHostAllocDefault));
  printf("%5.1f  random rows of 8 GiB from cudaHostAlloc\n", reader.by_kernel(table, kTableBytes));
  check(cudaFreeHost(table));
}

/// Repeating a little memory at many of the GPU's addresses tells its translation from the host's.
void measure_mapped(Reader& reader, size_t bytes) {
  CUmemAllocationProp properties = {};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {CU_MEM_LOCATION_TYPE_HOST_NUMA, 0};
  CUmemGenericAllocationHandle memory = 0;
  CUdeviceptr table = 0;
  check(cuMemCreate(&memory, bytes, &properties, 0));
  check(cuMemAddressReserve(&table, kTableBytes, 0, 0, 0));
  for (size_t offset = 0; offset < kTableBytes; offset += bytes) check(cuMemMap(table + offset, bytes, 0, memory, 0));
  const CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, 0}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  check(cuMemSetAccess(table, kTableBytes, &access, 1));
  printf("%5.1f  random rows of 8 GiB of addresses, on %zu MiB from cuMemCreate\n",
         reader.by_kernel(reinterpret_cast<void*>(table), kTableBytes), bytes / kMiB);
  check(cuMemUnmap(table, kTableBytes));
  check(cuMemAddressFree(table, kTableBytes));
  check(cuMemRelease(memory));
}

}  // namespace

int main() {
  Reader reader;
  puts("Nanoseconds for a row of 256 bytes");
  measure_registered(reader);
  measure_allocated(reader);
  measure_mapped(reader, kTableBytes);
  measure_mapped(reader, 32 * kMiB);
}
