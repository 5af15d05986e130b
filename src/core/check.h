// Argument validation. A message names the operator, the argument, what was expected and what came.
#pragma once

#include <initializer_list>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>

#include "narrows/tensor.h"

namespace narrows {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

/// Each method throws std::invalid_argument unless its condition holds.
class Check {
 public:
  explicit constexpr Check(std::string_view op) : op_(op) {}

  [[nodiscard]] constexpr std::string_view op() const { return op_; }

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... message) const {
    throw std::invalid_argument(concat(op_, ": ", message...));
  }

  template <class... Parts>
  void that(bool condition, const Parts&... message) const {
    if (!condition) fail(message...);
  }

  void dtype(std::string_view name, const Tensor& tensor, std::initializer_list<DType> allowed) const;
  /// float32, bfloat16 or float16.
  void floating(std::string_view name, const Tensor& tensor) const;
  void shape(std::string_view name, const Tensor& tensor, const Shape& expected) const;
  void device(std::string_view name, const Tensor& tensor, Device expected) const;
  void contiguous(std::string_view name, const Tensor& tensor) const;

 private:
  std::string_view op_;
};

}  // namespace narrows
