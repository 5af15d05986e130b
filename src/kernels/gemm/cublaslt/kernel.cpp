// The cuBLASLt back end. Its matrices are column-major, so it computes outᵀ = b · aᵀ: our weights are its A.
#include <algorithm>
#include <optional>
#include <tuple>

#include "core/memo.h"
#include "core/views.h"
#include "kernels/gemm/cublaslt/finish.h"
#include "kernels/gemm/cublaslt/library.h"
#include "kernels/gemm/kernels.h"

namespace narrows::gemm::cublaslt {
namespace {

constexpr int64_t kAlignment = 16;
constexpr uint64_t kMaxWorkspace = 32 << 20;

bool is_fp8(const GemmParams& params) { return params.b.type == CodeType::kFp8; }

cudaDataType cuda_type(DType dtype) {
  if (dtype == DType::kInt32) return CUDA_R_32I;
  if (dtype == DType::kFloat32) return CUDA_R_32F;
  return dtype == DType::kBFloat16 ? CUDA_R_16BF : CUDA_R_16F;
}

/// Where cuBLASLt finds the scales of FP8 operands.
struct Scales {
  const void* weights;
  const void* tokens;
};

using Algorithm = std::optional<cublasLtMatmulHeuristicResult_t>;

class Matmul {
 public:
  Matmul(const Library& functions, const GemmParams& params, const Scales& scales, DType result)
      : functions_(functions), params_(params), result_(result) {
    const bool fp8 = is_fp8(params);
    functions.check(functions.init_operation(
        &operation_, sizeof(operation_), fp8 ? CUBLAS_COMPUTE_32F : CUBLAS_COMPUTE_32I, fp8 ? CUDA_R_32F : CUDA_R_32I));
    set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    if (fp8) {
      // Fast accumulation stays off, as it is by default.
      const bool blocks = params.b.block_scaled;
      set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE,
          blocks ? CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F : CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
      set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE,
          blocks ? CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F : CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
      set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, scales.weights);
      set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, scales.tokens);
    }
    const cudaDataType codes = fp8 ? CUDA_R_8F_E4M3 : CUDA_R_8I;
    describe(weights_, codes, params.k, params.n, std::max(params.b.row_bytes, params.k));
    describe(tokens_, codes, params.k, params.m, std::max(params.a_stride, params.k));
    describe(results_, cuda_type(result), params.n, params.m, params.n);
  }

  Algorithm find_algorithm(const DeviceCall& call) {
    thread_local Memo<std::tuple<int64_t, int64_t, int64_t, int64_t, int64_t, WeightFormat, DType, int>, Algorithm>
        found;
    return found.get({params_.m, params_.n, params_.k, params_.a_stride, params_.b.row_bytes, params_.b.format, result_,
                      call.device().index},
                     [&] { return search(call); });
  }

  void run(const DeviceCall& call, void* results) {
    const Algorithm best = find_algorithm(call);
    if (!best) throw std::invalid_argument("cuBLASLt has no kernel for operands with these strides");
    const Tensor workspace = call.scratch(DType::kUInt8, {static_cast<int64_t>(best->workspaceSize)});
    const uint32_t one = is_fp8(params_) ? float_bits(1) : 1;
    const uint32_t zero = 0;
    functions_.check(functions_.multiply(functions_.handle(call.device().index), &operation_, &one, params_.b.codes,
                                         &weights_, params_.a, &tokens_, &zero, results, &results_, results, &results_,
                                         &best->algo, workspace.data, best->workspaceSize,
                                         static_cast<cudaStream_t>(call.stream())));
  }

 private:
  Algorithm search(const DeviceCall& call) {
    cublasLtMatmulPreferenceOpaque_t preference;
    functions_.check(functions_.init_preference(&preference, sizeof(preference)));
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      functions_.check(functions_.set_preference_attribute(&preference, attribute, &value, sizeof(value)));
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kMaxWorkspace);
    // The other schemes reduce a split-K in the output type.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, uint32_t{kAlignment});
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, uint32_t{kAlignment});
    cublasLtMatmulHeuristicResult_t best;
    int found = 0;
    const cublasStatus_t status =
        functions_.find_algorithms(functions_.handle(call.device().index), &operation_, &weights_, &tokens_, &results_,
                                   &results_, &preference, 1, &best, &found);
    if (status != CUBLAS_STATUS_SUCCESS || found == 0) return std::nullopt;
    return best;
  }

  template <class Value>
  void set(cublasLtMatmulDescAttributes_t attribute, Value value) {
    functions_.check(functions_.set_operation_attribute(&operation_, attribute, &value, sizeof(value)));
  }

  void describe(cublasLtMatrixLayoutOpaque_t& layout, cudaDataType type, int64_t rows, int64_t columns,
                int64_t stride) {
    functions_.check(functions_.init_layout(&layout, sizeof(layout), type, rows, columns, stride));
  }

  const Library& functions_;
  const GemmParams& params_;
  DType result_;
  cublasLtMatmulDescOpaque_t operation_{};
  cublasLtMatrixLayoutOpaque_t weights_{};
  cublasLtMatrixLayoutOpaque_t tokens_{};
  cublasLtMatrixLayoutOpaque_t results_{};
};

/// Whether cuBLASLt's result is final. Otherwise it goes to scratch memory, for FinishElement.
bool writes_directly(const GemmParams& params) {
  return is_fp8(params) && params.bias == nullptr && is_aligned(params.out, 256);
}

DType result_type(const GemmParams& params) {
  if (writes_directly(params)) return params.out_dtype;
  return is_fp8(params) ? DType::kFloat32 : DType::kInt32;
}

/// Scales [rows, columns] as cuBLASLt reads them: aligned, not repeated, and with rows of `width` floats.
Tensor aligned_scales(const DeviceCall& call, const Tensor& scales, int64_t width) {
  if (is_aligned(scales.data, kAlignment) && scales.strides == Shape{width, 1}) return scales;
  Tensor copy = call.scratch(DType::kFloat32, {scales.shape[0], width});
  if (width != scales.shape[1]) call.fill_zero(copy);
  call.copy(scales, narrow(copy, 1, 0, scales.shape[1]));
  return copy;
}

Tensor scale_vector(const DeviceCall& call, const float* scales, int64_t count, int64_t stride) {
  Tensor view = Tensor::contiguous(scales, DType::kFloat32, {1, count}, call.device());
  view.strides[1] = stride;
  return aligned_scales(call, view, count);
}

}  // namespace

std::string_view unsupported_reason(const DeviceCall& call, const GemmParams& params) {
  if (params.b.has_nibbles()) return "it has no GEMM with four-bit weights";
  if (params.a_is_float || params.b.type != params.a_type || params.b.group_size != 0 ||
      !describe(params.b.format).weight_type || (params.b.block_scaled && params.b.block_columns() != kScaleBlock)) {
    return "it has no GEMM for this weight format";
  }
  if (params.batch_invariant && !is_integer(params.b.type)) return "its float sums are not batch-invariant";
  if (library() == nullptr) return "libcublasLt, of CUDA 12.9 or later, was not found";
  if (params.n % kAlignment != 0 || params.k % kAlignment != 0) return "it needs N and K to be multiples of 16";
  if (params.b.block_scaled) {
    if (params.b.has_block_scales_by_row()) return "it cannot read a shard that was cut inside a block of rows";
    if (params.m % 4 != 0) return "with block scales it needs M to be a multiple of 4";
  }
  // The search reads no scale, and only wants to see aligned addresses.
  alignas(kAlignment) static const float placeholder = 0;
  Matmul matmul(*library(), params, {&placeholder, &placeholder}, result_type(params));
  return matmul.find_algorithm(call) ? "" : "it has no kernel for this shape and these types";
}

void run(const DeviceCall& call, const GemmParams& params) {
  Tensor weight_scales;
  Tensor token_scales = Tensor::contiguous(params.a_scale, DType::kFloat32, {}, call.device());
  if (params.b.block_scaled) {
    const Shape stored = {ceil_div(params.n, kScaleBlock), params.b.scale_row_stride};
    const Tensor all = Tensor::contiguous(params.b.scale, DType::kFloat32, stored, call.device());
    const int64_t blocks = ceil_div(params.k, kScaleBlock);
    weight_scales = aligned_scales(call, narrow(all, 1, 0, blocks), round_up(blocks, 4));
  } else if (is_fp8(params)) {
    weight_scales = scale_vector(call, params.b.scale, params.n, params.b.scale_row_stride);
    token_scales = scale_vector(call, params.a_scale, params.m, params.a_scale_stride);
  }
  Matmul matmul(*library(), params, {weight_scales.data, token_scales.data}, result_type(params));
  if (writes_directly(params)) {
    matmul.run(call, params.out);
    return;
  }
  const Tensor acc = call.scratch(result_type(params), {params.m, params.n});
  matmul.run(call, acc.data);
  call.for_each_index(params.m * params.n, 1, FinishElement{params, acc.data});
}

}  // namespace narrows::gemm::cublaslt
