#include "ops/decoder/checks.h"

#include "core/check.h"
#include "formats/floats.h"
#include "formats/schemes.h"
#include "narrows/detail/decoder_checks.h"

namespace narrows {
namespace {

constexpr std::string_view kName = "decoder_blocks";
constexpr Check kCheck(kName);

void check_floats(std::string_view name, const Tensor& tensor, const Shape& shape) {
  kCheck.device(name, tensor, {});
  kCheck.floating(name, tensor);
  kCheck.shape(name, tensor, shape);
  kCheck.contiguous(name, tensor);
}

void check_float32(std::string_view name, const Tensor& tensor, const Shape& shape) {
  kCheck.dtype(name, tensor, {DType::kFloat32});
  check_floats(name, tensor, shape);
}

/// `rows` is the weight's shape without its last axis.
void check_projection(std::string_view name, const Projection& projection, const Shape& rows, int64_t columns) {
  Shape shape = rows;
  shape.push_back(columns);
  const QuantizedWeight& weight = projection.weight;
  kCheck.device(name, weight.storage(), {});
  kCheck.that(weight.shape() == shape, name, " must have shape ", shape, ", got ", weight.shape());
  if (projection.bias) check_floats("a bias", *projection.bias, rows);
}

void check_attention(const DecoderBlock& block, int64_t width, int64_t kv_heads, int64_t dim) {
  const int64_t query_width = block.attention_out.weight.shape()[-1];
  kCheck.that(query_width % (kv_heads * dim) == 0, "attention_out must have a multiple of H_kv · D = ", kv_heads * dim,
              " columns, got ", query_width);
  check_floats("attention_norm", block.attention_norm, {width});
  check_projection("qkv", block.qkv, {query_width + 2 * kv_heads * dim}, width);
  check_projection("attention_out", block.attention_out, {width}, query_width);
  if (block.q_norm) check_floats("q_norm", *block.q_norm, {dim});
  if (block.k_norm) check_floats("k_norm", *block.k_norm, {dim});
}

void check_mlp(const DecoderBlock& block, int64_t width) {
  check_floats("mlp_norm", block.mlp_norm, {width});
  const Shape down = block.down.weight.shape();
  Shape gate_up_rows;
  if (block.router) {
    const int64_t experts = down[0];
    kCheck.that(down.rank() == 3 && experts <= detail::kMaxRoutedExperts,
                "with a router, down must be [E, W, I] with E at most ", detail::kMaxRoutedExperts, ", got ", down);
    check_floats("the router's weight", block.router->weight, {experts, width});
    const auto most = smaller<int64_t>(experts, detail::kMaxTopK);
    kCheck.that(block.router->top_k >= 1 && block.router->top_k <= most, "top_k must be 1 to ", most, ", got ",
                block.router->top_k);
    for (const Scheme scheme : {block.gate_up.weight.scheme(), block.down.weight.scheme()}) {
      kCheck.that(!describe(scheme).activation.is_static, "experts must quantize their input dynamically, got ",
                  scheme_name(scheme));
    }
    gate_up_rows.push_back(experts);
  }
  Shape down_rows = gate_up_rows;
  gate_up_rows.push_back(2 * down[-1]);
  down_rows.push_back(width);
  check_projection("gate_up", block.gate_up, gate_up_rows, width);
  check_projection("down", block.down, down_rows, down[-1]);
}

}  // namespace

void check_decoder(const DecoderArguments& arguments) {
  const Shape& x = arguments.x.shape;
  const Shape& cache = arguments.key_cache.shape;
  const auto blocks = static_cast<int64_t>(arguments.blocks.size());
  kCheck.that(blocks >= 1, "blocks must not be empty");
  kCheck.that(x.rank() == 2, "x must be [T, W], got ", x);
  kCheck.that(cache.rank() == 5 && cache[0] == blocks && cache[2] >= 1 && cache[3] >= 1, "key_cache must be [", blocks,
              ", pages, H_kv, D, 32], got ", cache);
  kCheck.that(arguments.value_cache.rank() == 5 && arguments.value_cache.shape[0] == blocks, "value_cache must be [",
              blocks, ", pages, H_kv, 32, D], got ", arguments.value_cache.shape);
  const Shape& out = arguments.out.shape;
  kCheck.that(out.rank() == 2 && out[0] <= x[0], "out must be [R, W] with R at most ", x[0], ", got ", out);
  check_float32("x", arguments.x, x);
  check_float32("out", arguments.out, {out[0], x[1]});
  check_float32("cos", arguments.cos, {x[0], cache[3] / 2});
  check_float32("sin", arguments.sin, {x[0], cache[3] / 2});
  // The first block's operators check the rest of the cache and the options, before they write to it.
  for (const DecoderBlock& block : arguments.blocks) {
    detail::check_gqa_range(kName, cache[1], arguments.position, x[0], block.window);
    check_attention(block, x[1], cache[2], cache[3]);
    check_mlp(block, x[1]);
  }
}

}  // namespace narrows
