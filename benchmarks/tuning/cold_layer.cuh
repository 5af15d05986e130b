// Times `linear` on the GPU without torch: back to back in a graph, with each call on another copy of the weights.
// The input is quantized apart, so that the GEMM takes the plans of a PDL chain. A GEMM of floats follows a kernel that
// takes no part in PDL instead, as it does in an engine, and the time includes that kernel.
#pragma once

#include <algorithm>
#include <chrono>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "core/views.h"
#include "cuda/launch.cuh"
#include "cuda/runtime.h"
#include "formats/floats.h"
#include "kernels/gemm/operands.h"
#include "narrows/narrows.h"

namespace narrows {

inline constexpr Device kGpu = {DeviceType::kCuda, 0};
inline constexpr int64_t kColdBytes = 400'000'000;

inline void ok(cudaError_t status) { cuda::check(status, "tuning"); }

/// Roughly normal: the sum of four uniform bytes of a hash.
static __global__ void fill_random(uint16_t* values, int64_t count) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  uint64_t hash = (index + count) * 0x9E3779B97F4A7C15;
  hash = (hash ^ hash >> 31) * 0xBF58476D1CE4E5B9;
  const int sum = __dp4a(static_cast<unsigned>(hash >> 29), 0x01010101U, 0U);
  if (index < count) values[index] = encode_bfloat16(static_cast<float>(sum - 510) / 148);
}

static __global__ void break_pdl_chain() {}

inline Tensor random_matrix(int64_t rows, int64_t columns) {
  Tensor matrix = Tensor::contiguous(nullptr, DType::kBFloat16, {rows, columns}, kGpu);
  matrix.owner = cuda::allocate(2 * matrix.numel());
  matrix.data = matrix.owner.get();
  fill_random<<<ceil_div(matrix.numel(), 256), 256>>>(static_cast<uint16_t*>(matrix.data), matrix.numel());
  ok(cudaDeviceSynchronize());
  return matrix;
}

/// Raises largest[0] to the largest gap and largest[1] to the largest value, as magnitude_bits.
static __global__ void compare(const uint16_t* got, const uint16_t* wanted, int64_t count, uint32_t* largest) {
  uint32_t gap = 0;
  uint32_t value = 0;
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    gap = max(gap, magnitude_bits(decode_bfloat16(got[i]) - decode_bfloat16(wanted[i])));
    value = max(value, magnitude_bits(decode_bfloat16(wanted[i])));
  }
  atomicMax(largest, gap);
  atomicMax(largest + 1, value);
}

/// The largest gap, relative to the largest value.
inline double difference(const Tensor& got, const Tensor& wanted) {
  const std::shared_ptr<void> scratch = cuda::allocate(2 * sizeof(float));
  float largest[2];
  cuda::fill_zero(scratch.get(), sizeof(largest), nullptr);
  compare<<<256, 256>>>(static_cast<uint16_t*>(got.data), static_cast<uint16_t*>(wanted.data), got.numel(),
                        static_cast<uint32_t*>(scratch.get()));
  ok(cudaMemcpy(largest, scratch.get(), sizeof(largest), cudaMemcpyDeviceToHost));
  return largest[0] / largest[1];
}

class ColdLayer {
 public:
  /// `kind` is a scheme, or w4a8_float_groups.
  ColdLayer(const std::string& kind, int64_t most_tokens, int64_t n, int64_t k)
      : x_(random_matrix(most_tokens, k)), out_(random_matrix(most_tokens, n)) {
    ok(cudaStreamCreate(&stream_));
    context_.stream = stream_;
    context_.gemm_backend = GemmBackend::kNative;
    const QuantizedWeight weight = random_weight(kind, n, k);
    const int64_t count = std::clamp<int64_t>(ceil_div(kColdBytes, weight.nbytes()), 2, 48);
    copies_ = cuda::allocate(count * weight.nbytes());
    for (int64_t copy = 0; copy < count; ++copy) {
      Tensor storage = weight.storage();
      storage.data = static_cast<char*>(copies_.get()) + copy * weight.nbytes();
      cuda::copy_bytes(storage.data, weight.storage().data, weight.nbytes(), stream_);
      weights_.emplace_back(storage, weight.descriptor());
    }
    cuda::synchronize(stream_);
    context_.allocate = one_buffer(std::max(kStreamKBytes, 2 * most_tokens * k + 4096));
    input_context_.allocate = one_buffer(2 * most_tokens * k + 4096);
  }
  ColdLayer(const ColdLayer&) = delete;
  ColdLayer& operator=(const ColdLayer&) = delete;
  ~ColdLayer() { cudaStreamDestroy(stream_); }

  /// From now on, every call quantizes its own input, and follows a kernel that takes no part in PDL.
  void isolate() {
    is_isolated_ = true;
    // A call has two buffers, for its activations and for stream-K.
    context_.allocate = [turn = 0, first = context_.allocate,
                         second = one_buffer(std::max(kStreamKBytes, 2 * x_.numel() + 4096))](Device device,
                                                                                              int64_t bytes) mutable {
      turn ^= 1;
      return (turn == 0 ? first : second)(device, bytes);
    };
  }

  void force_kernel(const std::string& name) {
    forced_ = {"linear", name};
    context_.forced_kernels = {&forced_, 1};
  }

  const QuantizedWeight& weight() const { return weights_.front(); }
  const Tensor& out() const { return out_; }
  std::string kernel(int64_t tokens) const { return which_kernel(context_, arguments(tokens, 0)); }

  /// The median of three replays, for one call. It leaves the results in out().
  double microseconds(int64_t tokens) {
    // Long calls need no more copies to leave L2 cold.
    const size_t calls = std::min<size_t>(weights_.size(), tokens > 1024 ? 4 : 48);
    ok(cudaMemsetAsync(out_.data, 0xFF, 2 * tokens * out_.shape[1], stream_));
    const cudaGraphExec_t replay = capture(tokens, calls);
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
    std::sort(times.begin(), times.end());
    // A rest keeps the power limit from slowing the next measurement.
    std::this_thread::sleep_for(std::chrono::duration<float, std::milli>((tokens > 256 ? 8 : 1) * times.back()));
    return 1000.0 * times[times.size() / 2] / calls;
  }

 private:
  static constexpr int64_t kStreamKBytes = 48 << 20;

  static decltype(Context::allocate) one_buffer(int64_t size) {
    return [size, buffer = cuda::allocate(size)](Device, int64_t bytes) {
      if (bytes > size) throw std::length_error("a call needs more scratch memory than the timer has");
      return buffer;
    };
  }

  QuantizedWeight random_weight(const std::string& kind, int64_t n, int64_t k) const {
    const Tensor floats = random_matrix(n, k);
    if (kind == "w4a8_float_groups") {
      WeightParts parts = unpack_weight(context_, quantize_weight(context_, floats, Scheme::kW4A16));
      parts.scheme = Scheme::kW4A8Dynamic;
      return pack_weight(context_, parts);
    }
    const Scheme scheme = parse_scheme(kind);
    if (scheme != Scheme::kW8A8Static) return quantize_weight(context_, floats, scheme, 128, scheme == Scheme::kW4A16);
    // Any positive scale serves for the input.
    WeightParts parts = unpack_weight(context_, quantize_weight(context_, floats, Scheme::kW8A8Dynamic));
    parts.scheme = scheme;
    parts.input_scale = narrow(parts.scale, 0, 0, 1);
    return pack_weight(context_, parts);
  }

  LinearArguments arguments(int64_t tokens, size_t copy) const {
    LinearArguments call = {narrow(x_, 0, 0, tokens), weights_[copy], std::nullopt, narrow(out_, 0, 0, tokens)};
    if (is_isolated_ || !accepts_quantized_input(call.weight)) return call;
    GemmParams params = describe_gemm(call.weight, tokens);
    const CodeBuffer buffer = allocate_activations(DeviceCall(input_context_, kGpu), params);
    call.x = buffer.codes;
    call.x_scale = buffer.floats;
    return call;
  }

  cudaGraphExec_t capture(int64_t tokens, size_t calls) const {
    ok(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeRelaxed));
    for (size_t copy = 0; copy < calls; ++copy) {
      const LinearArguments call = arguments(tokens, copy);
      if (call.x_scale) {
        quantize(context_, narrow(x_, 0, 0, tokens), activation_format(weight().scheme()), call.x, *call.x_scale);
      } else if (is_isolated_ || describe_gemm(call.weight, tokens).a_is_float) {
        break_pdl_chain<<<1, 32, 0, stream_>>>();
      }
      linear(context_, call);
    }
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    ok(cudaStreamEndCapture(stream_, &graph));
    ok(cudaGraphInstantiate(&replay, graph));
    ok(cudaGraphDestroy(graph));
    return replay;
  }

  Tensor x_;
  Tensor out_;
  std::shared_ptr<void> copies_;
  std::vector<QuantizedWeight> weights_;
  cudaStream_t stream_ = nullptr;
  Context context_;
  Context input_context_;
  ForcedKernel forced_;
  bool is_isolated_ = false;
};

}  // namespace narrows
