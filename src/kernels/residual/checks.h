// The argument checks that the operators on residual streams share.
#pragma once

#include <cfloat>
#include <string_view>

#include "kernels/residual/view.h"
#include "runtime/inputs.h"

namespace narrows {

class ResidualCheck : public SequenceCheck {
 public:
  /// Checks the residual, which the other tensors must agree with.
  ResidualCheck(std::string_view op, const Tensor& residual) : SequenceCheck(op, residual.device) {
    constexpr int64_t kWidest = 1 << 24;
    floating("residual", residual);
    that(residual.rank() == 3, "residual must be [T, M, H], got ", residual.shape);
    range("the number of streams in residual", residual.shape[1], 1, kMaxStreams);
    range("the width of residual", residual.shape[2], 8, kWidest);
    that(residual.shape[2] % 8 == 0, "the width of residual must be a multiple of 8, got ", residual.shape[2]);
    shape_ = {residual.shape[0], static_cast<int>(residual.shape[1]), static_cast<int>(residual.shape[2]),
              residual.dtype};
  }

  [[nodiscard]] ResidualShape residual_shape() const { return shape_; }

  void input(std::string_view name, const Tensor& tensor, DType type, const Shape& expected) const {
    dtype(name, tensor, {type});
    placed(name, tensor, expected);
  }

  [[nodiscard]] float epsilon(std::string_view name, double value) const {
    that(value >= 0 && value <= FLT_MAX, name, " must be finite and not negative, got ", value);
    return static_cast<float>(value);
  }

 private:
  ResidualShape shape_{};
};

/// For [T, H] or [T, M, H].
inline ResidualView residual_view(const Tensor& tensor) {
  const int64_t bytes = size_of(tensor.dtype);
  return {static_cast<uint8_t*>(tensor.data), tensor.strides[0] * bytes,
          tensor.rank() == 3 ? tensor.strides[1] * bytes : 0};
}

/// Provides inputs in the layouts that the kernels need, and owns any copies.
class ResidualInputs : public Inputs {
 public:
  explicit ResidualInputs(const DeviceCall& call) : Inputs(call), call_(call) {}

  const float* floats(const Tensor& tensor) { return static_cast<const float*>(keep(tensor).data); }

  ResidualView aligned_rows(const Tensor& tensor) {
    const ResidualView given = residual_view(tensor);
    const bool aligned = is_aligned(given.data, 16) && (given.token_stride | given.stream_stride) % 16 == 0;
    if (aligned && tensor.strides[-1] == 1) return given;
    const Tensor& copy = copies_.emplace_front(call_.scratch(tensor.dtype, tensor.shape));
    call_.copy(tensor, copy);
    return residual_view(copy);
  }

 private:
  const DeviceCall& call_;
  std::forward_list<Tensor> copies_;
};

}  // namespace narrows
