// One operator call's use of one device: it selects the device, and allocates, copies and loops there.
#pragma once

#include <cstdint>

#include "core/parallel.h"
#include "core/portable.h"
#include "cuda/runtime.h"
#include "narrows/context.h"
#include "narrows/tensor.h"

namespace narrows {

class DeviceCall {
 public:
  /// Throws std::runtime_error if this build cannot run on `device`.
  DeviceCall(const Context& context, Device device);
  ~DeviceCall();
  DeviceCall(const DeviceCall&) = delete;
  DeviceCall& operator=(const DeviceCall&) = delete;

  [[nodiscard]] const Context& context() const { return context_; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] bool on_gpu() const { return kBuiltWithCuda && device_.is_cuda(); }
  [[nodiscard]] void* stream() const { return context_.stream; }
  /// Then copies, fills and loops do nothing.
  [[nodiscard]] bool is_dry_run() const { return context_.dry_run != nullptr; }
  /// Zeros on the CPU.
  [[nodiscard]] const cuda::DeviceProps& gpu() const { return gpu_; }

  /// Uninitialized, contiguous and aligned to 256 bytes. Scratch may be dropped once its last user is queued.
  [[nodiscard]] Tensor scratch(DType dtype, const Shape& shape) const;
  /// The same, for a tensor that outlives the call.
  [[nodiscard]] Tensor allocate(DType dtype, const Shape& shape) const;

  /// `tensor` is contiguous.
  void fill_zero(const Tensor& tensor) const;
  /// Equal shapes, any strides. Types may differ if `to` is float32.
  void copy(const Tensor& from, const Tensor& to) const;
  /// `tensor` itself if it is contiguous and of that type, and otherwise a copy in scratch memory.
  [[nodiscard]] Tensor contiguous(const Tensor& tensor, DType dtype) const;
  [[nodiscard]] Tensor contiguous(const Tensor& tensor) const { return contiguous(tensor, tensor.dtype); }
  /// The same for has_dense_rows.
  [[nodiscard]] Tensor dense_rows(const Tensor& tensor) const;

  /// These three wait for the device, so they are for load time only. `tensor` is contiguous.
  void read(const Tensor& tensor, void* host) const;
  void write(const void* host, int64_t bytes, void* to) const;
  void synchronize() const;

  /// Calls body(i) for i = 0 to count - 1, in any order. `cost` is about the number of elements that one call handles.
  template <class Body>
  void for_each_index(int64_t count, int64_t cost, const Body& body) const {
    if (is_dry_run()) return;
    if constexpr (kBuiltWithCuda) {
      if (on_gpu()) {
        if (count > 0) cuda::launch_for_each(stream(), count, body);
        return;
      }
    }
    for_each_on_host(count, cost, body);
  }

  template <class Body>
  void for_each_on_host(int64_t count, int64_t cost, const Body& body) const {
    constexpr int64_t kElementsWorthAThread = 16384;
    const int64_t grain = ceil_div(kElementsWorthAThread, larger<int64_t>(cost, 1));
    for_each_range(context_, count, grain, [&body](int64_t first, int64_t last) {
      const Body local = body;  // Byte stores could alias the shared one, which would reload it for every element.
      for (int64_t index = first; index < last; ++index) local(index);
    });
  }

 private:
  [[nodiscard]] Tensor make(DType dtype, const Shape& shape, bool lasting) const;

  const Context& context_;
  Device device_;
  cuda::DeviceProps gpu_;
  int previous_gpu_ = 0;
};

}  // namespace narrows
