// Times `linear` under every plausible launch plan, to calibrate the cost model in src/gemm/sm90/choose.cpp.
//
// Reads lines of "scheme M N K" from standard input and writes CSV. `difference` is the largest gap between a plan's
// result and the default plan's, relative to the largest result. The default plan's row has width 0.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <iostream>
#include <string>
#include <thread>
#include <vector>

#include "cuda/launch.cuh"
#include "formats/weight_layout.h"
#include "gemm/sm90/plan.h"
#include "narrows/narrows.h"

namespace narrows {
namespace {

constexpr Device kGpu = {DeviceType::kCuda, 0};
constexpr int64_t kColdBytes = 400'000'000;

void ok(cudaError_t status) { cuda::check(status, "tuning"); }

/// Roughly normal: the sum of four uniform bytes of a hash.
__global__ void fill_random(uint16_t* values, int64_t count) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  uint64_t hash = (index + count) * 0x9E3779B97F4A7C15;
  hash = (hash ^ hash >> 31) * 0xBF58476D1CE4E5B9;
  const int sum = __dp4a(static_cast<unsigned>(hash >> 29), 0x01010101U, 0U);
  if (index < count) values[index] = encode_bfloat16(static_cast<float>(sum - 510) / 148);
}

/// Raises largest[0] to the largest gap and largest[1] to the largest value, as magnitude_bits.
__global__ void compare(const uint16_t* got, const uint16_t* wanted, int64_t count, uint32_t* largest) {
  uint32_t gap = 0;
  uint32_t value = 0;
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    gap = max(gap, magnitude_bits(decode_bfloat16(got[i]) - decode_bfloat16(wanted[i])));
    value = max(value, magnitude_bits(decode_bfloat16(wanted[i])));
  }
  atomicMax(largest, gap);
  atomicMax(largest + 1, value);
}

Tensor random_matrix(int64_t rows, int64_t columns) {
  Tensor matrix = Tensor::contiguous(nullptr, DType::kBFloat16, {rows, columns}, kGpu);
  matrix.owner = cuda::allocate(2 * matrix.numel());
  matrix.data = matrix.owner.get();
  fill_random<<<ceil_div(matrix.numel(), 256), 256>>>(static_cast<uint16_t*>(matrix.data), matrix.numel());
  ok(cudaDeviceSynchronize());
  return matrix;
}

class Tuner {
 public:
  Tuner(Scheme scheme, int64_t m, int64_t n, int64_t k)
      : x_(random_matrix(m, k)), out_(random_matrix(m, n)), wanted_(random_matrix(m, n)) {
    ok(cudaStreamCreate(&stream_));
    context_.stream = stream_;
    context_.gemm_backend = GemmBackend::kNative;
    const QuantizedWeight weight = quantize_weight(context_, random_matrix(n, k), scheme);
    // Long calls need no more copies to leave L2 cold.
    const int64_t count = std::clamp<int64_t>(ceil_div(kColdBytes, weight.nbytes()), 2, m > 1024 ? 4 : 48);
    copies_ = cuda::allocate(count * weight.nbytes());
    for (int64_t copy = 0; copy < count; ++copy) {
      Tensor storage = weight.storage();
      storage.data = static_cast<char*>(copies_.get()) + copy * weight.nbytes();
      cuda::copy_bytes(storage.data, weight.storage().data, weight.nbytes(), stream_);
      weights_.emplace_back(storage, weight.descriptor());
    }
    cuda::synchronize(stream_);
    context_.allocate = [scratch = cuda::allocate(2 * m * k + 4096)](Device, int64_t) { return scratch; };
    params_ = {.m = m, .n = n, .k = k, .b = WeightLayout::of(weight).matrix(weight.storage(), 0)};
    params_.b_is_packed = true;
    params_.out_dtype = DType::kBFloat16;
    linear(context_, {x_, weights_.front(), std::nullopt, wanted_});
  }
  ~Tuner() { cudaStreamDestroy(stream_); }

  std::vector<sm90::Choice> choices() const {
    std::vector<sm90::Choice> choices;
    for (const int width : sm90::kWidths) {
      for (int bits = 0; bits < 128; ++bits) {
        const sm90::Choice choice = {.width = width,
                                     .tokens_left = (bits & 64) != 0,
                                     .pair = (bits & 32) != 0 ? 2 : 1,
                                     .split = (bits & 7) + 1,
                                     .blocks_per_sm = (bits & 16) != 0 ? 2 : 1,
                                     .release_late = (bits & 8) != 0};
        if (is_plausible(choice)) choices.push_back(choice);
      }
    }
    return choices;
  }

  double microseconds() {
    ok(cudaMemsetAsync(out_.data, 0xFF, 2 * out_.numel(), stream_));
    ok(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeRelaxed));
    for (const QuantizedWeight& weight : weights_) linear(context_, {x_, weight, std::nullopt, out_});
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    ok(cudaStreamEndCapture(stream_, &graph));
    ok(cudaGraphInstantiate(&replay, graph));
    std::vector<cudaEvent_t> events(4);
    for (cudaEvent_t& event : events) {
      ok(cudaEventCreate(&event));
      ok(cudaGraphLaunch(replay, stream_));
      ok(cudaEventRecord(event, stream_));
    }
    cuda::synchronize(stream_);
    std::vector<float> times(events.size() - 1);
    for (size_t i = 0; i < times.size(); ++i) ok(cudaEventElapsedTime(&times[i], events[i], events[i + 1]));
    for (cudaEvent_t event : events) ok(cudaEventDestroy(event));
    ok(cudaGraphExecDestroy(replay));
    ok(cudaGraphDestroy(graph));
    std::sort(times.begin(), times.end());
    // A rest keeps the power limit from slowing the next plan.
    std::this_thread::sleep_for(std::chrono::duration<float, std::milli>(8 * times.back()));
    return 1000.0 * times[times.size() / 2] / weights_.size();
  }

  double difference() {
    float largest[2];
    cuda::fill_zero(largest_.get(), sizeof(largest), stream_);
    compare<<<256, 256, 0, stream_>>>(static_cast<uint16_t*>(out_.data), static_cast<uint16_t*>(wanted_.data),
                                      out_.numel(), static_cast<uint32_t*>(largest_.get()));
    cuda::copy_bytes(largest, largest_.get(), sizeof(largest), stream_);
    cuda::synchronize(stream_);
    return largest[0] / largest[1];
  }

 private:
  bool is_plausible(const sm90::Choice& choice) const {
    const cuda::DeviceFacts& gpu = cuda::device_facts(kGpu.index);
    const std::optional<sm90::Plan> plan = sm90::make_plan(params_, gpu, choice);
    if (!plan || (choice.pair > 1 && params_.m < 256)) return false;
    const int64_t tokens = plan->tiles.tile_tokens;
    if (4 * tokens < std::min<int64_t>(params_.m, 384) || (tokens > 16 && tokens >= 2 * params_.m)) return false;
    if (params_.m > 1024 && (choice.width < 128 || choice.release_late)) return false;
    return choice.split == 1 ||
           plan->tiles.clusters * plan->tiles.cluster_size() <= gpu.sm_count * choice.blocks_per_sm;
  }

  Tensor x_;
  Tensor out_;
  Tensor wanted_;
  std::shared_ptr<void> copies_;
  std::shared_ptr<void> largest_ = cuda::allocate(8);
  std::vector<QuantizedWeight> weights_;
  cudaStream_t stream_ = nullptr;
  Context context_;
  GemmParams params_;
};

}  // namespace
}  // namespace narrows

int main() {
  using narrows::sm90::Choice;
  std::puts("scheme,m,n,k,width,tokens_left,pair,split,blocks_per_sm,release_late,us,difference");
  std::string scheme;
  for (long m, n, k; std::cin >> scheme >> m >> n >> k;) {
    narrows::Tuner tuner(narrows::parse_scheme(scheme), m, n, k);
    const auto report = [&](const Choice& choice) {
      const double microseconds = tuner.microseconds();
      std::printf("%s,%ld,%ld,%ld,%d,%d,%d,%d,%d,%d,%.2f,%.2g\n", scheme.c_str(), m, n, k, choice.width,
                  choice.tokens_left, choice.pair, choice.split, choice.blocks_per_sm, choice.release_late,
                  microseconds, tuner.difference());
      std::fflush(stdout);
    };
    for (const Choice& choice : tuner.choices()) {
      narrows::sm90::force_choice(choice);
      report(choice);
    }
    narrows::sm90::force_choice(std::nullopt);
    report({.width = 0});
  }
}
