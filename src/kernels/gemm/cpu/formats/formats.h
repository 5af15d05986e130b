// The microkernels of all the formats that have one.
#pragma once

#include "kernels/gemm/cpu/formats/fixed_point.h"
#include "kernels/gemm/cpu/formats/fp8.h"
#include "kernels/gemm/cpu/formats/int4.h"
#include "kernels/gemm/cpu/formats/int8.h"
#include "kernels/gemm/cpu/formats/widening.h"

#if NARROWS_VECTOR_BYTES == 64
#include "kernels/gemm/cpu/formats/fp8_bf16.h"
#endif
