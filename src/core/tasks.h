// A loop over tasks of unequal cost, on the caller's executor.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/parallel.h"

namespace narrows {

/// Calls body(worker, task) for the tasks 0 to count - 1, which `workers` take in turn as they come free. No two calls
/// that overlap have the same worker. `body` must not throw.
template <class Body>
void for_each_task(const Context& context, int64_t workers, int64_t count, const Body& body) {
  std::atomic<int64_t> next = 0;
  for_each_range(context, workers, 1, [&](int64_t worker, int64_t /*last*/) {
    for (int64_t task = next++; task < count; task = next++) body(worker, task);
  });
}

}  // namespace narrows
