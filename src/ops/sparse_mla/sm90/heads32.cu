#include "ops/sparse_mla/sm90/attend.cuh"

namespace narrows::mla_sm90 {

template void attend<32>(const DeviceCall&, const SparseMlaParams&, const Division&, const Partials&);

}  // namespace narrows::mla_sm90
