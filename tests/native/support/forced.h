// A context that forces one entry of an operator's kernel table.
#pragma once

#include <string>
#include <utility>

#include "narrows/context.h"

namespace narrows::test {

/// Owns the name that it forces, so it cannot be copied.
class Forced : public Context {
 public:
  Forced(const Context& base, std::string op, std::string kernel = "reference")
      : Context(base), entry_{std::move(op), std::move(kernel)} {
    forced_kernels = {&entry_, 1};
  }
  Forced(const Forced&) = delete;
  Forced& operator=(const Forced&) = delete;

 private:
  ForcedKernel entry_;
};

}  // namespace narrows::test
