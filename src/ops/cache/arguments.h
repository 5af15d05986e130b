// The checks that rope, write_cache and read_cache share, and what their arguments mean to the kernels.
#pragma once

#include "core/check.h"
#include "kernels/norm_rope_store/params.h"
#include "narrows/cache.h"
#include "runtime/device_call.h"

namespace narrows {

/// `x` has its tokens first and its channels last.
void check_angles(const Check& check, const RopeAngles& angles, const Tensor& x);

/// Copies tables whose strides the kernels cannot follow. `angles` keeps the copies alive.
Rope rope_of(const DeviceCall& call, RopeAngles& angles);

/// Checks the tensors against the format, and describes their rows.
RowFormat checked_format(const Check& check, const PagedCache& paged);

}  // namespace narrows
