#include "cuda/sm90/tma.cuh"

#include <stdexcept>

#include "core/check.h"
#include "cuda/driver.cuh"

namespace narrows::cuda {

CUtensorMap make_tensor_map(const MatrixInMemory& matrix, int box_rows, int box_bytes,
                            std::initializer_list<OuterAxis> outer) {
  static const auto encode = find_in_driver<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  constexpr int kMaxAxes = 5;
  cuuint64_t sizes[kMaxAxes] = {static_cast<cuuint64_t>(matrix.columns), static_cast<cuuint64_t>(matrix.rows)};
  cuuint64_t strides[kMaxAxes - 1] = {static_cast<cuuint64_t>(matrix.stride_bytes)};
  cuuint32_t box[kMaxAxes] = {static_cast<cuuint32_t>(box_bytes / matrix.element_bytes),
                              static_cast<cuuint32_t>(box_rows)};
  cuuint32_t rank = 2;
  for (const OuterAxis& axis : outer) {
    sizes[rank] = axis.size;
    strides[rank - 1] = axis.stride_bytes;
    box[rank++] = axis.box;
  }
  const cuuint32_t steps[kMaxAxes] = {1, 1, 1, 1, 1};
  const auto type = matrix.element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  const auto swizzle = box_bytes == kSwizzleBytes ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  CUtensorMap map;
  const CUresult status = encode(&map, type, rank, const_cast<void*>(matrix.data), sizes, strides, box, steps,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                                 CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error(concat("CUDA error ", static_cast<int>(status), " while making the tensor map of ",
                                    matrix.rows, " x ", matrix.columns, " elements"));
  }
  return map;
}

}  // namespace narrows::cuda
