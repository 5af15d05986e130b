#include "ops/sparse_mla/sm90/kernel.cuh"

namespace narrows::mla::sm90 {

template void launch_attention_for<16>(const DeviceCall&, const SparseMlaParams&, const Plan&, const Partials&);

}  // namespace narrows::mla::sm90
