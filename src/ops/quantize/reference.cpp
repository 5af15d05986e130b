#include "ops/quantize/reference.h"

#include "ops/quantize/kernels.h"

namespace narrows {

void quantize_reference(const DeviceCall& call, const QuantizeParams& params) {
  const ScaleGrid& grid = params.grid;
  if (params.dynamic)
    call.for_each_index(grid.groups(), grid.group_rows * grid.group_columns, ComputeGroupScale{params});
  call.for_each_index(grid.rows * grid.columns / codes_per_byte(params.rule.type), 1, EncodeByte{params});
}

void dequantize_reference(const DeviceCall& call, const QuantizeParams& params) {
  call.for_each_index(params.grid.rows * params.grid.columns, 1, DecodeElement{params});
}

}  // namespace narrows
