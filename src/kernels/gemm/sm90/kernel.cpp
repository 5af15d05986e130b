#include <tuple>

#include "core/memo.h"
#include "kernels/gemm/kernels.h"
#include "kernels/gemm/sm90/launch.h"

namespace narrows {
namespace sm90 {
namespace {

thread_local std::optional<Choice> forced_choice;

/// Weighing the choices takes longer than the rest of a call, and a model repeats a few shapes.
Choice remembered_choice(const DeviceCall& call, const GemmParams& params) {
  using Key = std::tuple<int64_t, int64_t, int64_t, GemmKind, int64_t, bool, bool, bool, bool, int>;
  thread_local Memo<Key, Choice> choices;
  const Key key = {params.m,
                   params.n,
                   params.k,
                   params.kind(),
                   params.b.group_size,
                   params.b.has_block_scales_by_row(),
                   can_stage(params),
                   params.a_zero_point != nullptr,
                   params.is_chained,
                   call.device().index};
  return choices.get(key, [&] { return choose(params, call.gpu()); });
}

Plan plan_for(const DeviceCall& call, const GemmParams& params) {
  const std::optional<Plan> plan =
      make_plan(params, call.gpu(), forced_choice ? *forced_choice : remembered_choice(call, params));
  if (!plan) throw std::invalid_argument("the forced launch plan does not fit this product");
  return *plan;
}

std::string name(const DeviceCall& call, const GemmParams& params) {
  const Plan plan = plan_for(call, params);
  const DenseTiles& tiles = plan.tiles;
  return concat("native/sm90_", gemm_kind_name(params.kind()), "_m", tiles.tile_tokens, "n", tiles.tile_rows,
                plan.variant.tokens_left ? "_tokens_left" : "", tiles.pair > 1 ? "_paired" : "",
                tiles.split > 1 ? concat("_split", tiles.split) : "");
}

void run(const DeviceCall& call, const GemmParams& params) {
  const Plan plan = plan_for(call, params);
  with_kind(params.kind(), [&](auto kind) { launch<decltype(kind)::value>(call, params, plan); });
}

}  // namespace

void force_choice(std::optional<Choice> choice) { forced_choice = choice; }

}  // namespace sm90

const GemmKernel kSm90Gemm = {refuses_nothing, sm90::name, sm90::run};

}  // namespace narrows
