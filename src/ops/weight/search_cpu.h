// The loop bodies that search for scales, compiled once for each instruction set.
#pragma once

#include <cstdint>

#include "cpu/dispatch.h"
#include "ops/weight/group_search.h"
#include "ops/weight/int4_search.h"

namespace narrows {

/// Runs the calls from `first` to `last` - 1.
template <cpu::Isa kIsa, class Search>
void search_groups(const Search& search, int64_t first, int64_t last);

}  // namespace narrows
