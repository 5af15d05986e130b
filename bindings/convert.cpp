#include "convert.h"

#include <tvm/ffi/dtype.h>

#include <algorithm>
#include <array>
#include <string>
#include <utility>

namespace narrows::bindings {
namespace {

constexpr std::array<std::pair<DType, DLDataType>, 10> kTypes = {{
    {DType::kBFloat16, {kDLBfloat, 16, 1}},
    {DType::kFloat32, {kDLFloat, 32, 1}},
    {DType::kUInt8, {kDLUInt, 8, 1}},
    {DType::kInt8, {kDLInt, 8, 1}},
    {DType::kFloat16, {kDLFloat, 16, 1}},
    {DType::kFloat8E4M3, {kDLFloat8_e4m3fn, 8, 1}},
    {DType::kFloat8E8M0, {kDLFloat8_e8m0fnu, 8, 1}},
    {DType::kInt16, {kDLInt, 16, 1}},
    {DType::kInt32, {kDLInt, 32, 1}},
    {DType::kInt64, {kDLInt, 64, 1}},
}};

DType to_dtype(std::string_view name, DLDataType type) {
  for (const auto& [ours, theirs] : kTypes) {
    if (theirs.code == type.code && theirs.bits == type.bits && type.lanes == 1) return ours;
  }
  throw std::invalid_argument(std::string(name) + " has the unsupported type " + ffi::DLDataTypeToString(type).c_str());
}

Device to_device(std::string_view name, DLDevice device) {
  if (device.device_type == kDLCUDA) return {DeviceType::kCuda, device.device_id};
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return {};
  throw std::invalid_argument(std::string(name) + " must be on the CPU or on a CUDA device");
}

/// The allocator interface of ffi::Tensor, over memory that exists already.
struct SharedMemory {
  Tensor tensor;

  void AllocData(DLTensor* target) const { target->data = tensor.data; }  // NOLINT(readability-identifier-naming)
  void FreeData(DLTensor* /*target*/) {}                                  // NOLINT(readability-identifier-naming)
};

}  // namespace

Tensor view(std::string_view name, const ffi::TensorView& tensor) {
  return view_as(name, tensor, to_dtype(name, tensor.dtype()));
}

Tensor view_as(std::string_view name, const ffi::TensorView& tensor, DType dtype) {
  if (tensor.ndim() > Shape::kMaxRank) {
    throw std::invalid_argument(std::string(name) + " may have at most " + std::to_string(Shape::kMaxRank) + " axes");
  }
  if (tensor.data_ptr() == nullptr && tensor.numel() > 0) {
    throw std::invalid_argument(std::string(name) + " must hold data, got a tensor with no memory behind it");
  }
  if (reinterpret_cast<uintptr_t>(tensor.data_ptr()) % size_of(dtype) != 0) {
    throw std::invalid_argument(std::string(name) + " must start at a multiple of its element size: clone it");
  }
  return {tensor.data_ptr(),
          dtype,
          to_device(name, tensor.device()),
          Shape(std::span(tensor.shape().data(), tensor.shape().size())),
          Shape(std::span(tensor.strides().data(), tensor.strides().size())),
          nullptr};
}

std::optional<Tensor> view(std::string_view name, const OptionalTensor& tensor) {
  if (!tensor.has_value()) return std::nullopt;
  return view(name, tensor.value());
}

std::optional<Tensor> view_mask(std::string_view name, const OptionalTensor& mask) {
  if (!mask.has_value()) return std::nullopt;
  const DLDataType type = mask.value().dtype();
  if (type.code != kDLBool) {
    throw std::invalid_argument(std::string(name) + " must be bool, got " + ffi::DLDataTypeToString(type).c_str());
  }
  return view_as(name, mask.value(), DType::kUInt8);
}

QuantizedWeight view(const ffi::TensorView& storage, const ffi::Shape& descriptor) {
  QuantizedWeight::Descriptor words{};
  std::copy_n(descriptor.begin(), std::min(descriptor.size(), words.size()), words.begin());
  return {view("weight", storage), words};
}

ffi::Tensor release(const Tensor& tensor) {
  const auto* type = std::find_if(kTypes.begin(), kTypes.end(), [&](auto& row) { return row.first == tensor.dtype; });
  return ffi::Tensor::FromNDAlloc(SharedMemory{tensor}, ffi::Shape(tensor.shape.begin(), tensor.shape.end()),
                                  type->second, {tensor.device.is_cuda() ? kDLCUDA : kDLCPU, tensor.device.index});
}

}  // namespace narrows::bindings
