// The loop body of DeviceCall::copy.
#pragma once

#include <cstdint>

#include "formats/codes.h"
#include "narrows/tensor.h"

namespace narrows {

/// Call i copies one run of the innermost axis. Axes are listed innermost first, merged where both tensors allow.
struct StridedCopy {
  const void* from;
  void* to;
  DType from_dtype;
  int64_t element_bytes;
  bool converts;
  int64_t run;
  int rank = 1;
  int64_t sizes[Shape::kMaxRank] = {1};
  int64_t from_strides[Shape::kMaxRank] = {};
  int64_t to_strides[Shape::kMaxRank] = {};

  StridedCopy(const Tensor& source, const Tensor& target, int64_t run_length)
      : from(source.data),
        to(target.data),
        from_dtype(source.dtype),
        element_bytes(size_of(target.dtype)),
        converts(source.dtype != target.dtype),
        run(run_length) {
    for (int axis = source.rank() - 1; axis >= 0; --axis) add_axis(source, target, axis);
  }

  [[nodiscard]] int64_t count() const {
    int64_t runs = ceil_div(sizes[0], run);
    for (int axis = 1; axis < rank; ++axis) runs *= sizes[axis];
    return runs;
  }

  NARROWS_INLINE void operator()(int64_t index) const {
    const int64_t runs = ceil_div(sizes[0], run);
    const int64_t first = index % runs * run;
    int64_t source = first * from_strides[0];
    int64_t target = first * to_strides[0];
    index /= runs;
    for (int axis = 1; axis < rank; ++axis) {
      source += index % sizes[axis] * from_strides[axis];
      target += index % sizes[axis] * to_strides[axis];
      index /= sizes[axis];
    }
    const int64_t length = smaller(run, sizes[0] - first);
    if (converts) {
      for (int64_t i = 0; i < length; ++i) {
        static_cast<float*>(to)[target + i * to_strides[0]] = load(source + i * from_strides[0]);
      }
    } else if (element_bytes == 1) {
      move<uint8_t>(source, target, length);
    } else if (element_bytes == 2) {
      move<uint16_t>(source, target, length);
    } else if (element_bytes == 4) {
      move<float>(source, target, length);
    } else {
      move<int64_t>(source, target, length);
    }
  }

 private:
  void add_axis(const Tensor& source, const Tensor& target, int axis) {
    if (source.shape[axis] == 1) return;
    int last = rank - 1;
    if (sizes[last] > 1) {
      if (source.strides[axis] == from_strides[last] * sizes[last] &&
          target.strides[axis] == to_strides[last] * sizes[last]) {
        sizes[last] *= source.shape[axis];
        return;
      }
      last = rank++;
    }
    sizes[last] = source.shape[axis];
    from_strides[last] = source.strides[axis];
    to_strides[last] = target.strides[axis];
  }

  [[nodiscard]] NARROWS_INLINE float load(int64_t index) const {
    if (from_dtype == DType::kFloat8E4M3) return decode_e4m3(static_cast<const uint8_t*>(from)[index]);
    if (from_dtype == DType::kFloat8E8M0) return decode_e8m0(static_cast<const uint8_t*>(from)[index]);
    return load_number(from, from_dtype, index);
  }

  template <class T>
  NARROWS_INLINE void move(int64_t source, int64_t target, int64_t length) const {
    const T* in = static_cast<const T*>(from) + source;
    T* out = static_cast<T*>(to) + target;
    for (int64_t i = 0; i < length; ++i) out[i * to_strides[0]] = in[i * from_strides[0]];
  }
};

}  // namespace narrows
