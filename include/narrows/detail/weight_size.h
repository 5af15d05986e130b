// What a weight will take, before it exists. It serves the Python package's loading, and is no public API.
#pragma once

#include <cstdint>

#include "narrows/scheme.h"

namespace narrows::detail {

/// Of a packed weight's code and its share of a group's scale and zero point, without the rows' scales or any padding.
/// `group_size` is 0 for no groups. `is_general` is for group scales that rule out the scheme's usual form.
double bytes_per_element(Scheme scheme, int64_t group_size, bool has_zero_points, bool is_general);

}  // namespace narrows::detail
