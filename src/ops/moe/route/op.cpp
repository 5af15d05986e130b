#include <algorithm>
#include <cmath>

#include "ops/moe/route/kernels.h"
#include "runtime/inputs.h"
#include "runtime/kernel_table.h"

namespace narrows {
namespace {

constexpr std::string_view kName = "moe_route";

void check_options(const SequenceCheck& check, const MoeRouteArguments& arguments, int64_t experts) {
  const int64_t groups = arguments.num_groups;
  check.that(groups >= 1 && experts % groups == 0, "num_groups must divide the ", experts, " experts, got ", groups);
  check.range("top_groups", arguments.top_groups, 1, groups);
  check.that(arguments.group_score != GroupScore::kTop2Sum || groups == 1 || groups < experts,
             "group_score 'top2_sum' needs two experts in a group, got ", groups, " groups of one");
  check.range("top_k", arguments.top_k, 1, std::min<int64_t>(kMaxTopK, experts / groups * arguments.top_groups));
}

void check_inputs(const SequenceCheck& check, const MoeRouteArguments& arguments, int64_t rows, int64_t experts) {
  const auto optional = [&](std::string_view name, const std::optional<Tensor>& tensor,
                            std::initializer_list<DType> types, int64_t size) {
    if (!tensor) return;
    check.dtype(name, *tensor, types);
    check.placed(name, *tensor, {size});
  };
  check.that(arguments.image_bias.has_value() == arguments.image_mask.has_value(),
             "image_bias and image_mask go together, got only ", arguments.image_bias ? "image_bias" : "image_mask");
  check.that(arguments.token_ids.has_value() == arguments.hash_table.has_value(),
             "token_ids and hash_table go together, got only ", arguments.token_ids ? "token_ids" : "hash_table");
  optional("bias", arguments.bias, {DType::kFloat32}, experts);
  optional("image_bias", arguments.image_bias, {DType::kFloat32}, experts);
  optional("image_mask", arguments.image_mask, {DType::kUInt8}, rows);
  optional("token_ids", arguments.token_ids, {DType::kInt32, DType::kInt64}, rows);
  if (const std::optional<Tensor>& table = arguments.hash_table) {
    check.that(table->rank() == 2, "hash_table must be [V, ", arguments.top_k, "], got ", table->shape);
    check.integers("hash_table", table, {table->shape[0], arguments.top_k});
  }
}

void check_arguments(const MoeRouteArguments& arguments) {
  const Tensor& logits = arguments.logits;
  const SequenceCheck check(kName, logits.device);
  check.floating("logits", logits);
  check.that(logits.rank() == 2 && logits.shape[1] >= 1 && logits.shape[1] <= kMaxRoutedExperts,
             "logits must be [T, E] with E from 1 to ", kMaxRoutedExperts, ", got ", logits.shape);
  check.that(std::isfinite(arguments.scale), "scale must be finite, got ", arguments.scale);
  check_options(check, arguments, logits.shape[1]);
  check_inputs(check, arguments, logits.shape[0], logits.shape[1]);
  check.output("topk_weights", arguments.topk_weights, DType::kFloat32, {logits.shape[0], arguments.top_k});
  check.output("topk_ids", arguments.topk_ids, DType::kInt32, {logits.shape[0], arguments.top_k});
}

void route_cpu(const DeviceCall& call, const RouteParams& params) {
  cpu::with_current_isa([&](auto isa) {
    call.for_each_on_host(params.rows, params.experts,
                          [&](int64_t row) { route_row_cpu<decltype(isa)::value>(params, row); });
  });
}

void route_reference(const DeviceCall& /*call*/, const RouteParams& params) {
  for (int64_t row = 0; row < params.rows; ++row) route_row_reference(params, row);
}

constexpr Kernel<RouteParams> kKernels[] = {
#if NARROWS_WITH_CUDA
    {"cuda", Arch::kCuda, route_cuda},
#endif
    {"cpu", Arch::kCpu, route_cpu},
    {"reference", Arch::kCpu, route_reference},
};

}  // namespace

Scoring parse_scoring(std::string_view name) {
  if (name == "softmax") return Scoring::kSoftmax;
  if (name == "sigmoid") return Scoring::kSigmoid;
  if (name == "sqrt_softplus") return Scoring::kSqrtSoftplus;
  Check(kName).fail("scoring must be softmax, sigmoid or sqrt_softplus, got '", name, "'");
}

GroupScore parse_group_score(std::string_view name) {
  if (name == "top2_sum") return GroupScore::kTop2Sum;
  if (name == "max") return GroupScore::kMax;
  Check(kName).fail("group_score must be top2_sum or max, got '", name, "'");
}

void moe_route(const Context& context, const MoeRouteArguments& arguments) {
  check_arguments(arguments);
  const DeviceCall call(context, arguments.logits.device);
  if (arguments.logits.numel() == 0) return;
  Inputs inputs(call);
  const auto address = [&](const std::optional<Tensor>& tensor) {
    return tensor ? inputs.keep(*tensor).data : nullptr;
  };
  const Tensor& logits = inputs.keep_blocks(arguments.logits);
  const RouteParams params = {.rows = logits.shape[0],
                              .experts = static_cast<int>(logits.shape[1]),
                              .top_k = static_cast<int>(arguments.top_k),
                              .logits = logits.data,
                              .dtype = logits.dtype,
                              .stride = logits.strides[0],
                              .bias = static_cast<const float*>(address(arguments.bias)),
                              .image_bias = static_cast<const float*>(address(arguments.image_bias)),
                              .image_mask = static_cast<const uint8_t*>(address(arguments.image_mask)),
                              .token_ids = address(arguments.token_ids),
                              .token_ids_are_int64 = arguments.token_ids && arguments.token_ids->dtype == DType::kInt64,
                              .hash_table = inputs.integers(arguments.hash_table),
                              .vocabulary = arguments.hash_table ? arguments.hash_table->shape[0] : 0,
                              .scoring = arguments.scoring,
                              .normalize = arguments.normalize,
                              .scale = arguments.scale,
                              .num_groups = static_cast<int>(arguments.num_groups),
                              .top_groups = static_cast<int>(arguments.top_groups),
                              .group_size = static_cast<int>(logits.shape[1] / arguments.num_groups),
                              .group_score = arguments.group_score,
                              .weights = static_cast<float*>(arguments.topk_weights.data),
                              .ids = static_cast<int32_t*>(arguments.topk_ids.data)};
  run_kernel(Check(kName), kKernels, call, params);
}

}  // namespace narrows
