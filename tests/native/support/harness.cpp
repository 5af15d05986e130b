#include "support/harness.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "core/check.h"
#include "core/views.h"
#include "formats/codes.h"
#include "runtime/kernel_table.h"
#include "support/gpu/memory.h"

namespace narrows::test {
namespace {

std::mt19937 generator;

int64_t size_in_bytes(const Tensor& tensor) { return tensor.numel() * size_of(tensor.dtype); }

/// `tensor` is contiguous.
void write_bytes(const DeviceCall& call, const Tensor& tensor, const void* bytes) {
  if (tensor.numel() == 0) return;
  if (!call.on_gpu()) {
    std::memcpy(tensor.data, bytes, size_in_bytes(tensor));
  } else if constexpr (kBuiltWithCuda) {
    // A copy from pageable memory has read its source when it returns.
    cuda::copy_bytes(tensor.data, bytes, size_in_bytes(tensor), call.stream());
  }
}

bool is_wide_float(DType dtype) { return std::count(std::begin(kFloatTypes), std::end(kFloatTypes), dtype) > 0; }

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Target& target) {
  return stream << (target.device.is_cuda() ? "cuda" : cpu::isa_name(target.isa));
}

std::vector<Target> gpu_targets() {
  try {
    const Context context;
    const DeviceCall call(context, {DeviceType::kCuda, 0});
    if constexpr (kBuiltWithCuda) keep_freed_gpu_memory();
    return {{call.device(), cpu::available_isas().back()}};
  } catch (const std::runtime_error&) {
    return {};
  }
}

namespace {

std::vector<Target> gpu_targets_for(Arch arch) {
  std::vector<Target> targets = gpu_targets();
  const Context context;
  std::erase_if(targets, [&](const Target& target) { return !arch_mismatch({context, target.device}, arch).empty(); });
  return targets;
}

}  // namespace

std::vector<Target> sm80_targets() { return gpu_targets_for(Arch::kSm80); }
std::vector<Target> sm90_targets() { return gpu_targets_for(Arch::kSm90); }

std::vector<Target> cpu_targets() {
  std::vector<Target> targets;
  for (const cpu::Isa isa : cpu::available_isas()) targets.push_back({{}, isa});
  return targets;
}

std::vector<Target> all_targets() {
  std::vector<Target> targets = gpu_targets();
  for (const Target& target : cpu_targets()) targets.push_back(target);
  return targets;
}

void TargetTest::SetUp() {
  generator.seed();
  cpu::set_current_isa(GetParam().isa);
}

void TargetTest::TearDown() { cpu::set_current_isa(cpu::available_isas().back()); }

const Context& TargetTest::context() {
  static const std::unique_ptr<Executor> pool = make_thread_pool(3);
  static const Context shared{pool.get(), nullptr, {}, GemmBackend::kNative};
  return shared;
}

Tensor TargetTest::poisoned(DType dtype, const Shape& shape, Placement placement) {
  const DeviceCall call(context(), GetParam().device);
  const int64_t gaps = shape.rank() == 2 && shape[0] > 0 ? (shape[0] - 1) * placement.row_gap : 0;
  const Tensor memory = call.scratch(dtype, {placement.offset + shape.product() + gaps});
  write_bytes(call, memory, std::vector<uint8_t>(size_in_bytes(memory), 0xFF).data());
  Tensor tensor = reshape(narrow(memory, 0, placement.offset, shape.product()), shape);
  if (gaps > 0) tensor.strides[0] += placement.row_gap;
  return tensor;
}

Tensor TargetTest::upload(const Tensor& host, Placement placement) {
  const DeviceCall call(context(), GetParam().device);
  Tensor dense = call.scratch(host.dtype, host.shape);
  write_bytes(call, dense, download(host).data);
  if (placement.offset == 0 && placement.row_gap == 0) return dense;
  Tensor placed = poisoned(host.dtype, host.shape, placement);
  call.copy(dense, placed);
  return placed;
}

WeightParts TargetTest::upload(WeightParts host) {
  host.values = upload(host.values);
  host.scale = upload(host.scale);
  for (std::optional<Tensor>* part : {&host.group_scale, &host.input_scale, &host.input_zero_point, &host.zero_point}) {
    if (*part) *part = upload(**part);
  }
  return host;
}

Tensor host_tensor(DType dtype, const Shape& shape) {
  const Context context;
  return DeviceCall(context, {}).allocate(dtype, shape);
}

Tensor download(const Tensor& tensor) {
  const Context context;
  const DeviceCall call(context, tensor.device);
  Tensor host = host_tensor(tensor.dtype, tensor.shape);
  call.read(call.contiguous(tensor), host.data);
  return host;
}

Tensor random_floats(DType dtype, const Shape& shape, float low, float high) {
  Tensor host = host_tensor(dtype, shape);
  std::uniform_real_distribution<float> draw(low, high);
  for (int64_t index = 0; index < shape.product(); ++index) store_float(host.data, dtype, index, draw(generator));
  return host;
}

Tensor random_codes(DType dtype, const Shape& shape) {
  Tensor host = host_tensor(dtype, shape);
  std::generate_n(static_cast<uint8_t*>(host.data), size_in_bytes(host), [dtype] {
    const auto byte = static_cast<uint8_t>(generator());
    return dtype == DType::kFloat8E4M3 && (byte & kE4M3Nan) == kE4M3Nan ? byte - 1 : byte;
  });
  return host;
}

testing::AssertionResult same_bits(const Tensor& got, const Tensor& want) {
  if (got.dtype != want.dtype || got.shape != want.shape) {
    return testing::AssertionFailure() << concat(got.dtype, got.shape, " is not ", want.dtype, want.shape);
  }
  const Tensor a = download(got);
  const Tensor b = download(want);
  const auto* a_bytes = static_cast<const uint8_t*>(a.data);
  const auto* b_bytes = static_cast<const uint8_t*>(b.data);
  const int64_t bytes = size_in_bytes(a);
  for (int64_t byte = 0; byte < bytes; ++byte) {
    if (a_bytes[byte] == b_bytes[byte]) continue;
    const int64_t index = byte / size_of(a.dtype);
    const auto holds_nan = [&](const Tensor& tensor) { return is_nan(load_float(tensor.data, tensor.dtype, index)); };
    if (is_wide_float(a.dtype) && holds_nan(a) && holds_nan(b)) continue;
    return testing::AssertionFailure() << concat("element ", index, " of ", a.dtype, a.shape, " has the byte ",
                                                 +a_bytes[byte], ", not ", +b_bytes[byte]);
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult close_to(const Tensor& got, const Tensor& want, float share) {
  const Tensor host = download(got);
  const std::span values(static_cast<const float*>(want.data), want.numel());
  float largest = 0;
  for (const float value : values) largest = std::max(largest, std::abs(value));
  const float narrow_rounding = got.dtype == DType::kBFloat16 ? 0x1p-8F : 0x1p-11F;
  const float rounding = got.dtype == DType::kFloat32 ? 0 : narrow_rounding;
  for (int64_t index = 0; index < std::ssize(values); ++index) {
    const float value = load_float(host.data, host.dtype, index);
    const float size = std::max(std::abs(values[index]), 0x1p-14F);  // Below this, float16's steps shrink no more.
    if (std::abs(value - values[index]) <= share * largest + rounding * size) continue;
    return testing::AssertionFailure() << concat("row ", index / got.shape[-1], ", column ", index % got.shape[-1],
                                                 " of ", got.dtype, got.shape, " is ", value, ", not ", values[index]);
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult refuses(std::string_view message, const std::function<void()>& call) {
  try {
    call();
  } catch (const std::invalid_argument& error) {
    return testing::AssertionResult(error.what() == message) << "the message is: " << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace narrows::test
