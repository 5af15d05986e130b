// Sparse MLA's back ends, and the front with a choice among them.
#pragma once

#include "device/call.h"
#include "narrows/sparse_mla.h"
#include "ops/sparse_mla/params.h"

namespace narrows {

/// A plan's storage holds a mask for each row, and then a schedule of this size at a multiple of 16 bytes.
inline constexpr int64_t kMlaScheduleBytes = 0;
inline constexpr int64_t kMlaScheduleBytesPerRow = 0;

struct SparseMlaBackend {
  /// Writes the masks, which slot mode does not have, and whatever schedule `attend` reads.
  void (*plan)(const DeviceCall& call, const MlaWork& work, const MlaMasks& masks, void* schedule);
  void (*attend)(const DeviceCall& call, const SparseMlaParams& params);
};

/// The plan of a back end that has no schedule.
void plan_masks(const DeviceCall& call, const MlaWork& work, const MlaMasks& masks, void* schedule);

/// On either device.
void reference_sparse_mla(const DeviceCall& call, const SparseMlaParams& params);
void cpu_sparse_mla(const DeviceCall& call, const SparseMlaParams& params);

void sm90_sparse_mla(const DeviceCall& call, const SparseMlaParams& params);

void sparse_mla_with(const SparseMlaBackend& backend, const Context& context, const SparseMlaArguments& arguments,
                     const SparseMlaResult& result);

}  // namespace narrows
