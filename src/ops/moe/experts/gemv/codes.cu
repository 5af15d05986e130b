#include "ops/moe/experts/gemv/kernel.cuh"

namespace narrows::moe {

template void launch_gemv<1>(const GemvArguments&, void*);

}  // namespace narrows::moe
