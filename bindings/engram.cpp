#include "convert.h"

namespace narrows::bindings {
namespace {

void engram_hash(ffi::TensorView token_ids, ffi::TensorView cu_seqlens_q, ffi::TensorView multipliers,
                 ffi::TensorView bucket_sizes, const OptionalTensor& history, int64_t pad_id, ffi::TensorView out) {
  const EngramHashArguments arguments{view("token_ids", token_ids),     view("cu_seqlens_q", cu_seqlens_q),
                                      view("multipliers", multipliers), view("bucket_sizes", bucket_sizes),
                                      view("history", history),         pad_id};
  narrows::engram_hash(torch_context(arguments.token_ids.device), arguments, view("out", out));
}

void engram_lookup(ffi::TensorView ids, ffi::TensorView table, const OptionalTensor& scales, ffi::TensorView out) {
  const Tensor rows = view("ids", ids);
  narrows::engram_lookup(torch_context(rows.device), rows, {view("table", table), view("scales", scales)},
                         view("out", out));
}

void engram_gate(ffi::TensorView residual, ffi::TensorView key, ffi::TensorView value, ffi::TensorView weight,
                 const OptionalTensor& token_mask, double eps, ffi::TensorView out) {
  const EngramGateArguments arguments{view("residual", residual),
                                      view("key", key),
                                      view("value", value),
                                      view("weight", weight),
                                      view_mask("token_mask", token_mask),
                                      eps};
  narrows::engram_gate(torch_context(arguments.residual.device), arguments, view("out", out));
}

}  // namespace

NARROWS_EXPORT(engram_hash, engram_hash);
NARROWS_EXPORT(engram_lookup, engram_lookup);
NARROWS_EXPORT(engram_gate, engram_gate);

}  // namespace narrows::bindings
