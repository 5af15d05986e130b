// SearchInt4Group, compiled once for each instruction set.
#pragma once

#include <cstdint>

#include "cpu/dispatch.h"
#include "ops/weight/int4_search.h"

namespace narrows {

/// Runs the calls from `first` to `last` - 1.
template <cpu::Isa kIsa>
void search_int4_groups(const SearchInt4Group& search, int64_t first, int64_t last);

}  // namespace narrows
