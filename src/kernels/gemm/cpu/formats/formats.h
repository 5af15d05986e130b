// The microkernels of all the formats that have one.
#pragma once

#include "kernels/gemm/cpu/formats/fixed_point.h"
#include "kernels/gemm/cpu/formats/fp8.h"
#include "kernels/gemm/cpu/formats/int4.h"
#include "kernels/gemm/cpu/formats/int8.h"
#include "kernels/gemm/cpu/formats/widening.h"
