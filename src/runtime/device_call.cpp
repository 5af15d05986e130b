#include "runtime/device_call.h"

#include <sys/mman.h>

#include <cstring>
#include <new>
#include <stdexcept>

#include "core/views.h"
#include "runtime/strided_copy.h"

namespace narrows {
namespace {

constexpr std::align_val_t kAlignment{256};

int64_t size_in_bytes(const Tensor& tensor) { return tensor.numel() * size_of(tensor.dtype); }

/// Decoding streams weights once a token, and with small pages it stalls on a TLB miss every 4 KB. Only a hint.
void ask_for_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = int64_t{2} << 20;
  const auto skipped = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(data) % kHugePage);
  const int64_t covered = (bytes - skipped) / kHugePage * kHugePage;
  if (covered > 0) madvise(static_cast<char*>(data) + skipped, covered, MADV_HUGEPAGE);
#endif
}

}  // namespace

DeviceCall::DeviceCall(const Context& context, Device device) : context_(context), device_(device) {
  if (!device.is_cuda()) return;
  if constexpr (kBuiltWithCuda) {
    gpu_ = cuda::device_props(device.index);
    previous_gpu_ = cuda::exchange_device(device.index);
  } else {
    throw std::runtime_error("this build of narrows has no CUDA kernels; build it with nvcc on PATH, or use the CPU");
  }
}

DeviceCall::~DeviceCall() {
  if constexpr (kBuiltWithCuda) {
    if (on_gpu() && previous_gpu_ != device_.index) cuda::restore_device(previous_gpu_);
  }
}

Tensor DeviceCall::make(DType dtype, const Shape& shape, bool lasting) const {
  Tensor tensor = Tensor::contiguous(nullptr, dtype, shape, device_);
  const auto bytes = larger<int64_t>(size_in_bytes(tensor), 1);
  if (!on_gpu()) {
    tensor.owner = {::operator new(bytes, kAlignment), [](void* data) { ::operator delete(data, kAlignment); }};
    if (lasting) ask_for_huge_pages(tensor.owner.get(), bytes);
  } else if (context_.allocate) {
    tensor.owner = context_.allocate(device_, bytes);
  } else if constexpr (kBuiltWithCuda) {
    tensor.owner = lasting ? cuda::allocate(bytes) : cuda::allocate_on_stream(bytes, stream());
  }
  tensor.data = tensor.owner.get();
  return tensor;
}

Tensor DeviceCall::scratch(DType dtype, const Shape& shape) const { return make(dtype, shape, false); }

Tensor DeviceCall::allocate(DType dtype, const Shape& shape) const { return make(dtype, shape, true); }

void DeviceCall::fill_zero(const Tensor& tensor) const {
  if (tensor.numel() == 0 || is_dry_run()) return;
  if (!on_gpu()) {
    std::memset(tensor.data, 0, size_in_bytes(tensor));
  } else if constexpr (kBuiltWithCuda) {
    cuda::fill_zero(tensor.data, size_in_bytes(tensor), stream());
  }
}

void DeviceCall::copy(const Tensor& from, const Tensor& to) const {
  if (from.numel() == 0) return;
  // A CPU thread amortizes its index arithmetic over a long run. GPU threads take short ones, to stay coalesced.
  const StridedCopy body(from, to, on_gpu() ? 4 : 4096);
  for_each_index(body.count(), smaller(body.run, body.sizes[0]), body);
}

Tensor DeviceCall::contiguous(const Tensor& tensor, DType dtype) const {
  if (tensor.dtype == dtype && is_contiguous(tensor)) return tensor;
  Tensor result = scratch(dtype, tensor.shape);
  copy(tensor, result);
  return result;
}

Tensor DeviceCall::dense_rows(const Tensor& tensor) const {
  return has_dense_rows(tensor) ? tensor : contiguous(tensor);
}

void DeviceCall::read(const Tensor& tensor, void* host) const {
  if (tensor.numel() == 0) return;
  if (!on_gpu()) {
    std::memcpy(host, tensor.data, size_in_bytes(tensor));
  } else if constexpr (kBuiltWithCuda) {
    cuda::copy_bytes(host, tensor.data, size_in_bytes(tensor), stream());
    synchronize();
  }
}

void DeviceCall::write(const void* host, int64_t bytes, void* to) const {
  if (bytes == 0) return;
  if (!on_gpu()) {
    std::memcpy(to, host, bytes);
  } else if constexpr (kBuiltWithCuda) {
    cuda::copy_bytes(to, host, bytes, stream());
    synchronize();
  }
}

void DeviceCall::synchronize() const {
  if constexpr (kBuiltWithCuda) {
    if (on_gpu()) cuda::synchronize(stream());
  }
}

}  // namespace narrows
