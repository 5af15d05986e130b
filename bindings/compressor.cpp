#include "convert.h"

namespace narrows::bindings {
namespace {

void compress_kv(ffi::TensorView kv, ffi::TensorView norm_weight, ffi::TensorView start_positions, int64_t ratio,
                 ffi::TensorView cu_seqlens_q, const OptionalTensor& gate, const OptionalTensor& state,
                 const OptionalTensor& block_table, const OptionalTensor& position_bias, bool overlap, double eps,
                 ffi::TensorView latent, ffi::TensorView positions, ffi::TensorView token_index) {
  const CompressKvArguments arguments{.kv = view("kv", kv),
                                      .norm_weight = view("norm_weight", norm_weight),
                                      .cu_seqlens_q = view("cu_seqlens_q", cu_seqlens_q),
                                      .start_positions = view("start_positions", start_positions),
                                      .gate = view("gate", gate),
                                      .state = view("state", state),
                                      .block_table = view("block_table", block_table),
                                      .position_bias = view("position_bias", position_bias),
                                      .ratio = ratio,
                                      .overlap = overlap,
                                      .eps = eps};
  narrows::compress_kv(torch_context(arguments.kv.device), arguments,
                       {view("latent", latent), view("positions", positions), view("token_index", token_index)});
}

}  // namespace

NARROWS_EXPORT(compress_kv, compress_kv);

}  // namespace narrows::bindings
