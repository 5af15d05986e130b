// The pool of make_thread_pool, for work that comes in many short calls.
#pragma once

#include <chrono>
#include <memory>

#include "narrows/context.h"

namespace narrows {

/// Its threads spin for so long before they sleep. A call never waits for a thread that has not begun a range.
std::unique_ptr<Executor> make_spinning_pool(int num_threads, std::chrono::microseconds spin);

}  // namespace narrows
