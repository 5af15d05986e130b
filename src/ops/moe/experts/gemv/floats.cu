#include "ops/moe/experts/gemv/kernel.cuh"

namespace narrows::moe {

template void launch_gemv<2>(const GemvArguments&, void*);

}  // namespace narrows::moe
