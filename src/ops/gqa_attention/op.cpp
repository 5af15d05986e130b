#include <cmath>
#include <limits>

#include "core/tasks.h"
#include "narrows/detail/decoder_checks.h"
#include "ops/gqa_attention/reference.h"
#include "runtime/kernel_table.h"

namespace narrows {
namespace {

constexpr Check kCheck("gqa_attention");

template <class Append>
void append_tokens(const DeviceCall& call, const GqaParams& params, Append append) {
  call.for_each_on_host(params.tokens * params.kv_heads, (params.group + 2) * params.dim,
                        [&](int64_t index) { append(params, index / params.kv_heads, index % params.kv_heads); });
}

void run_cpu(const DeviceCall& call, const GqaParams& params) {
  constexpr int64_t kScoresWorthAThread = 256;
  const int64_t tiles = ceil_div(params.rows(), kGqaTileRows);
  const int64_t keys = smaller(params.position + params.tokens, params.window);
  const auto workers = clamped<int64_t>(params.tokens * params.heads() * keys / kScoresWorthAThread, 1,
                                        smaller<int64_t>(num_threads(call.context()), tiles * params.kv_heads));
  const Tensor scores = call.scratch(DType::kFloat32, {workers, kGqaTileRows * params.score_stride()});
  cpu::with_current_isa([&](auto isa) {
    append_tokens(call, params, gqa_append_cpu<decltype(isa)::value>);
    // Workers stay on one KV head at a time, which keeps it in their caches. Its longest tiles go first.
    for_each_task(call.context(), workers, tiles * params.kv_heads, [&](int64_t worker, int64_t task) {
      gqa_attend_cpu<decltype(isa)::value>(params, task / tiles, (tiles - 1 - task % tiles) * kGqaTileRows,
                                           static_cast<float*>(scores.data) + worker * scores.strides[0]);
    });
  });
}

void run_reference(const DeviceCall& call, const GqaParams& params) {
  append_tokens(call, params, [](const GqaParams& all, int64_t token, int64_t kv_head) {
    gqa_append_reference(all, token, kv_head);
  });
  call.for_each_on_host(params.kv_heads * params.rows(), (params.position + params.tokens) * params.dim,
                        [&](int64_t i) { gqa_attend_reference(params, i / params.rows(), i % params.rows()); });
}

constexpr Kernel<GqaParams> kKernels[] = {{"cpu", Arch::kCpu, run_cpu}, {"reference", Arch::kCpu, run_reference}};

void* checked(std::string_view name, const Tensor& tensor, DType dtype, const Shape& shape) {
  kCheck.device(name, tensor, {});
  kCheck.dtype(name, tensor, {dtype});
  kCheck.shape(name, tensor, shape);
  kCheck.contiguous(name, tensor);
  return tensor.data;
}

HeadNorm checked_norm(std::string_view name, const std::optional<Tensor>& weight, int64_t dim) {
  if (!weight) return {};
  kCheck.floating(name, *weight);
  return {checked(name, *weight, weight->dtype, {dim}), weight->dtype};
}

/// The sizes come from key_cache and qkv.
GqaParams checked_sizes(const GqaAttentionArguments& arguments) {
  const Shape& cache = arguments.key_cache.shape;
  const Shape& qkv = arguments.qkv.shape;
  kCheck.that(cache.rank() == 4 && cache[1] >= 1 && cache[2] >= 16 && cache[2] % 16 == 0 && cache[2] <= kGqaMaxHeadDim,
              "key_cache must be [pages, H_kv, D, 32], with D a multiple of 16 up to 512, got ", cache);
  const int64_t kv_width = cache[1] * cache[2];
  kCheck.that(qkv.rank() == 2 && qkv[1] > 2 * kv_width && qkv[1] % kv_width == 0,
              "qkv must be [T, (H + 2 H_kv) · D], with H a multiple of H_kv and H_kv · D = ", kv_width, ", got ", qkv);
  detail::check_gqa_range("gqa_attention", cache[0], arguments.position, qkv[0], arguments.window);
  const int64_t window = arguments.window.value_or(std::numeric_limits<int64_t>::max());
  return {qkv[0], cache[1], qkv[1] / kv_width - 2, cache[2], arguments.position, window};
}

}  // namespace

void detail::check_gqa_range(std::string_view op, int64_t pages, int64_t position, int64_t tokens,
                             std::optional<int64_t> window) {
  const Check check(op);
  const int64_t room = pages * kGqaPageTokens;
  check.that(position >= 0 && position <= room - tokens, "position must leave room for ", tokens,
             " tokens in a cache of ", room, ", got ", position);
  check.that(window.value_or(1) >= 1, "window must be at least 1, got ", window.value_or(1));
}

void gqa_attention(const Context& context, const GqaAttentionArguments& arguments) {
  GqaParams params = checked_sizes(arguments);
  const auto [tokens, pages, dim] = std::array{params.tokens, arguments.key_cache.shape[0], params.dim};
  const auto floats = [](std::string_view name, const Tensor& tensor, const Shape& shape) {
    return static_cast<float*>(checked(name, tensor, DType::kFloat32, shape));
  };
  const auto cache = [&](std::string_view name, const Tensor& tensor, const Shape& shape) {
    return static_cast<uint16_t*>(checked(name, tensor, params.cache_dtype, shape));
  };
  kCheck.dtype("key_cache", arguments.key_cache, {DType::kFloat16, DType::kBFloat16});
  params.cache_dtype = arguments.key_cache.dtype;
  params.keys = cache("key_cache", arguments.key_cache, {pages, params.kv_heads, dim, kGqaPageTokens});
  params.values = cache("value_cache", arguments.value_cache, {pages, params.kv_heads, kGqaPageTokens, dim});
  params.qkv = floats("qkv", arguments.qkv, arguments.qkv.shape);
  params.cos = floats("cos", arguments.cos, {tokens, dim / 2});
  params.sin = floats("sin", arguments.sin, {tokens, dim / 2});
  params.out = floats("out", arguments.out, {tokens, params.heads() * dim});
  params.q_norm = checked_norm("q_norm", arguments.q_norm, dim);
  params.k_norm = checked_norm("k_norm", arguments.k_norm, dim);
  params.eps = arguments.eps;
  params.softmax_scale = arguments.softmax_scale.value_or(1 / std::sqrt(static_cast<float>(dim)));
  kCheck.that(params.eps >= 0 && is_finite(params.eps), "eps must be finite and at least 0, got ", params.eps);
  kCheck.that(is_finite(params.softmax_scale), "softmax_scale must be finite, got ", params.softmax_scale);

  const DeviceCall call(context, {});
  if (tokens == 0) return;
  const Tensor queries = call.scratch(DType::kFloat32, arguments.out.shape);
  params.queries = static_cast<float*>(queries.data);
  run_kernel(kCheck, kKernels, call, params);
}

}  // namespace narrows
