// The kernels of row jobs, and the choice among them.
#pragma once

#include <initializer_list>

#include "cpu/dispatch.h"
#include "device/call.h"
#include "device/rows/job.h"

namespace narrows {

inline constexpr int kMaxJobsAtOnce = 3;

/// Runs one job, or up to kMaxJobsAtOnce independent ones whose inputs have one 16-bit type. On the GPU that is usually
/// one launch.
void run_rows(const DeviceCall& call, std::initializer_list<RowJob> jobs);

/// Scalar code for either device.
void run_rows_reference(const DeviceCall& call, const RowJob& job);

/// Whether the fast kernel of the call's device takes the job.
bool has_fast_kernel(const DeviceCall& call, const RowJob& job);

template <cpu::Isa kIsa>
void run_rows_cpu(const Context& context, const RowJob& job);
void run_rows_sm90(const DeviceCall& call, std::initializer_list<RowJob> jobs);

}  // namespace narrows
