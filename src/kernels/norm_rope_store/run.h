// The kernels of row jobs, and the choice among them.
#pragma once

#include "cpu/dispatch.h"
#include "kernels/norm_rope_store/job.h"
#include "runtime/device_call.h"

namespace narrows {

void run_rows(const DeviceCall& call, const RowJob& job);

/// Scalar code for either device.
void run_rows_reference(const DeviceCall& call, const RowJob& job);

/// Whether the fast kernel of the call's device takes the job.
bool has_fast_kernel(const DeviceCall& call, const RowJob& job);

template <cpu::Isa kIsa>
void run_rows_cpu(const Context& context, const RowJob& job);
void run_rows_sm90(const DeviceCall& call, const RowJob& job);
/// run_rows_sm90 hands such jobs on.
bool only_rotates_halves(const RowJob& job);
void rotate_halves_sm90(const DeviceCall& call, const RowJob& job);

}  // namespace narrows
