#include "core/views.h"

#include <cstddef>

namespace narrows {
namespace {

Shape drop_first(const Shape& shape) { return Shape(std::span(shape.begin() + 1, shape.end())); }

Shape insert(const Shape& shape, int axis, int64_t value) {
  Shape result(std::span(shape.begin(), shape.begin() + axis));
  result.push_back(value);
  for (int later = axis; later < shape.rank(); ++later) result.push_back(shape[later]);
  return result;
}

}  // namespace

bool is_contiguous(const Tensor& tensor) {
  if (tensor.numel() <= 1) return true;
  return has_dense_rows(tensor) && row_stride(tensor) == tensor.shape[-1];
}

Shape replace_last(const Shape& shape, int count, const Shape& tail) {
  Shape result(std::span(shape.begin(), shape.end() - count));
  for (const int64_t size : tail) result.push_back(size);
  return result;
}

int64_t count_rows(const Shape& shape) {
  int64_t rows = 1;
  for (int axis = 0; axis + 1 < shape.rank(); ++axis) rows *= shape[axis];
  return rows;
}

std::optional<int64_t> row_stride(const Tensor& tensor) {
  int64_t stride = tensor.shape[-1];
  if (tensor.numel() == 0) return stride;
  int64_t rows = 1;
  for (int axis = tensor.rank() - 2; axis >= 0; --axis) {
    if (tensor.shape[axis] == 1) continue;
    if (rows == 1) stride = tensor.strides[axis];
    if (tensor.strides[axis] != stride * rows) return std::nullopt;
    rows *= tensor.shape[axis];
  }
  return stride;
}

bool has_dense_rows(const Tensor& tensor) {
  return tensor.numel() == 0 || ((tensor.shape[-1] == 1 || tensor.strides[-1] == 1) && row_stride(tensor));
}

Tensor narrow(Tensor tensor, int axis, int64_t first, int64_t count) {
  tensor.data = static_cast<std::byte*>(tensor.data) + first * tensor.strides[axis] * size_of(tensor.dtype);
  tensor.shape[axis] = count;
  return tensor;
}

Tensor select(const Tensor& tensor, int64_t index) {
  Tensor result = narrow(tensor, 0, index, 1);
  result.shape = drop_first(tensor.shape);
  result.strides = drop_first(tensor.strides);
  return result;
}

Tensor repeat(const Tensor& tensor, int axis, int64_t size) {
  const int position = axis < 0 ? axis + tensor.rank() + 1 : axis;
  Tensor result = tensor;
  result.shape = insert(tensor.shape, position, size);
  result.strides = insert(tensor.strides, position, 0);
  return result;
}

Tensor reshape(const Tensor& tensor, const Shape& shape) {
  Tensor result = Tensor::contiguous(tensor.data, tensor.dtype, shape, tensor.device);
  result.owner = tensor.owner;
  return result;
}

}  // namespace narrows
