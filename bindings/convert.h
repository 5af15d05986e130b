// Between tvm-ffi's values and the library's.
#pragma once

#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/optional.h>
#include <tvm/ffi/string.h>

#include <optional>
#include <stdexcept>
#include <string_view>

#include "narrows/narrows.h"

namespace narrows::bindings {

namespace ffi = tvm::ffi;
using OptionalTensor = ffi::Optional<ffi::TensorView>;

/// `name` is for the message if the library has no such type or device.
Tensor view(std::string_view name, const ffi::TensorView& tensor);
std::optional<Tensor> view(std::string_view name, const OptionalTensor& tensor);
/// The same bits as elements of `dtype`, which must have their size.
Tensor view_as(std::string_view name, const ffi::TensorView& tensor, DType dtype);
/// The library has no boolean type, and reads a mask's bytes.
std::optional<Tensor> view_mask(std::string_view name, const OptionalTensor& mask);
QuantizedWeight view(const ffi::TensorView& storage, const ffi::Shape& descriptor);

/// Hands a contiguous tensor that the library allocated over to Python.
ffi::Tensor release(const Tensor& tensor);

/// torch's threads, current stream and caching allocator, and the thread's choice of kernels.
Context torch_context(Device device);

/// Raises the library's std::invalid_argument as ValueError.
template <auto kFunction>
struct Guarded;

template <class Result, class... Arguments, Result (*kFunction)(Arguments...)>
struct Guarded<kFunction> {
  static Result call(Arguments... arguments) {
    try {
      return kFunction(arguments...);
    } catch (const std::invalid_argument& error) {
      throw ffi::Error("ValueError", error.what(), "");
    }
  }
};

}  // namespace narrows::bindings

/// For use inside narrows::bindings.
#define NARROWS_EXPORT(name, function) TVM_FFI_DLL_EXPORT_TYPED_FUNC(name, Guarded<function>::call)
