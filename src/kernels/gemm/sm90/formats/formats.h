// The policies of all the formats that have Hopper kernels.
#pragma once

#include "kernels/gemm/sm90/formats/f16.h"
#include "kernels/gemm/sm90/formats/fp8.h"
#include "kernels/gemm/sm90/formats/fp8_block.h"
#include "kernels/gemm/sm90/formats/int4.h"
#include "kernels/gemm/sm90/formats/int4_float_groups.h"
#include "kernels/gemm/sm90/formats/int8.h"
#include "kernels/gemm/sm90/formats/mxfp4_fp8.h"
#include "kernels/gemm/sm90/formats/weight_only.h"
