#include "ops/moe/experts/cuda/chain.h"

#include <algorithm>

#include "core/views.h"
#include "kernels/gemm/cuda/tile_scheduler.h"
#include "kernels/gemm/operands.h"
#include "ops/moe/experts/cuda/launch.h"

namespace narrows {
namespace {

using moe::CodeRows;
using moe::FloatRows;

constexpr int64_t kVector = 8;

/// The first `size` columns of a matrix with dense rows, placed so that they end at column `end`.
FloatRows float_rows(const Tensor& matrix, int64_t size, int64_t end) {
  const int64_t stride = count_rows(matrix.shape) == 1 ? 0 : row_stride(matrix).value_or(0);
  const bool aligned = is_aligned(matrix.data, 16) && stride * size_of(matrix.dtype) % 16 == 0 && size % kVector == 0 &&
                       end % kVector == 0;
  return {matrix.data, stride, static_cast<int>(end - size), static_cast<int>(size), aligned};
}

CodeRows code_rows(const CodeBuffer& buffer, const GemmParams& gemm) {
  return {static_cast<uint8_t*>(buffer.codes.data),
          static_cast<int>(gemm.a_stride / gemm.a_bytes()),
          gemm.a_type,
          static_cast<float*>(buffer.floats.data),
          gemm.a_scale_block_stride,
          gemm.a_is_float};
}

/// With few tokens, DRAM would idle while the pairs are sorted.
moe::ExpertPrefetch plan_expert_prefetch(const DeviceCall& call, const MoeParams& params,
                                         const GroupedGemmParams& gate_up) {
  constexpr int64_t kMaxTokens = 128;
  constexpr int64_t kMaxPairs = 8;
  if (params.counts != nullptr || params.tokens > kMaxTokens) return {};
  const int64_t bytes = (params.tokens == 1 ? 4 : 8) << 20;
  const int pairs = static_cast<int>(std::min(params.pairs(), kMaxPairs));
  const int ctas = static_cast<int>(ceil_div(count_prefetch_ctas(call.gpu()), pairs));
  return {prefetch_first_k_blocks(gate_up.gemm, gate_up.gemm.n, 1, bytes / pairs, ctas), pairs, gate_up.expert_bytes};
}

/// One call's kernels. Each step's scratch memory is free again for the next one's.
class Chain {
 public:
  Chain(const DeviceCall& call, const MoeProblem& problem, const GroupedGemm& family)
      : call_(call),
        problem_(problem),
        params_(problem.params),
        family_(family),
        gate_up_(describe(problem.w_gate_up)),
        down_(describe(problem.w_down)),
        tiling_(family.choose_tiling(call.gpu(), params_.pairs(), problem.expected_pairs, params_.experts,
                                     gate_up_.gemm, down_.gemm)),
        lists_(
            call.scratch(DType::kInt32, {2 * int64_t{tiling_.tiles} + moe::kGemms + params_.pairs() + tiling_.tokens})),
        dispatch_{tiling_, static_cast<gemm::ExpertTile*>(lists_.data)} {
    dispatch_.claimed = reinterpret_cast<int32_t*>(dispatch_.tiles + tiling_.tiles);
    dispatch_.row_of_pair = dispatch_.claimed + moe::kGemms;
    dispatch_.token_of_row = dispatch_.row_of_pair + params_.pairs();
  }

  void run() {
    down_.gemm.m = tiling_.tokens;
    const CodeBuffer activations = allocate_activations(call_, down_.gemm);
    project_up(code_rows(activations, down_.gemm));
    const Tensor results = allocate_results(params_.hidden, down_.gemm);
    family_.run(call_, down_, tiling_, {.tiles = dispatch_.tiles, .claimed = dispatch_.claimed + 1, .is_ready = true});
    moe::combine(call_, params_, dispatch_.row_of_pair, float_rows(results, params_.hidden, params_.hidden));
  }

 private:
  [[nodiscard]] GroupedGemmParams describe(const QuantizedWeight& weight) const {
    GroupedGemmParams grouped = describe_grouped_gemm(weight, params_.tokens);
    grouped.gemm.out_dtype = params_.dtype;
    grouped.gemm.a_dtype = operand_dtype(call_.device(), params_.dtype);
    return grouped;
  }

  Tensor allocate_results(int64_t columns, GemmParams& gemm) const {
    Tensor results = call_.scratch(params_.dtype, {tiling_.tokens, columns});
    gemm.out = results.data;
    return results;
  }

  /// Sorts the pairs, and points the first GEMM and its `work` at the tokens. Returns their memory.
  CodeBuffer dispatch(gemm::GroupedWork& work) {
    // From so many activations on, a kernel of their own quantizes them sooner than the sort's large CTAs do.
    constexpr int64_t kManyActivations = 16 << 20;
    GemmParams& first = gate_up_.gemm;
    const Tensor x = problem_.x_scale ? Tensor() : call_.dense_rows(problem_.x);
    FloatRows floats = problem_.x_scale ? FloatRows() : float_rows(x, params_.hidden, first.k);
    const bool can_scatter = moe::can_scatter(params_, floats);
    const bool sorts = can_scatter && family_.wants_sorted_tokens != nullptr &&
                       family_.wants_sorted_tokens(first, problem_.expected_pairs, params_.experts);
    CodeBuffer tokens;
    // The first GEMM gathers whole K blocks.
    if (problem_.x_scale) {
      tokens = attach_activations(call_, problem_.x, *problem_.x_scale, first, true);
    } else if (!sorts && first.a_is_float && params_.hidden % gemm::kBlockK == 0 &&
               is_readable_in_place(call_, x, first)) {
      attach_floats(x, first);
      tokens.codes = x;
      floats = {};
    } else {
      first.m = sorts ? tiling_.tokens : params_.tokens;
      tokens = allocate_activations(call_, first);
    }
    first.m = tiling_.tokens;
    const CodeRows to = code_rows(tokens, first);
    const bool scatters = sorts || (can_scatter && params_.tokens * floats.size >= kManyActivations);
    if (scatters) {
      moe::dispatch_tokens(call_, params_, dispatch_, {}, to, {});
      moe::scatter_tokens(call_, params_, sorts ? dispatch_.row_of_pair : nullptr, floats, to);
    } else {
      moe::dispatch_tokens(call_, params_, dispatch_, floats, to, plan_expert_prefetch(call_, params_, gate_up_));
    }
    work.sources = sorts ? nullptr : dispatch_.token_of_row;
    return tokens;
  }

  /// Everything up to the second GEMM's activations.
  void project_up(const CodeRows& activations) {
    gemm::GroupedWork work = {
        .tiles = dispatch_.tiles, .claimed = dispatch_.claimed, .swiglu_limit = params_.activation.limit};
    const CodeBuffer tokens = dispatch(work);
    const int64_t columns = params_.intermediate;
    GemmParams& second = down_.gemm;
    const bool can_fuse = params_.is_plain_swiglu() && family_.can_fuse_swiglu != nullptr &&
                          family_.can_fuse_swiglu(gate_up_.gemm, tiling_);
    if (can_fuse && (!tiling_.swap_ab || second.a_is_float) && second.k == columns) {
      gate_up_.gemm.out = activations.codes;
      second.a_stride = columns * second.a_bytes();
      work.block_scales = activations.scales;
      work.block_scale_stride = activations.block_stride;
      return family_.run(call_, gate_up_, tiling_, work);
    }
    // Gated results are read in whole vectors, which a shard may begin inside.
    const bool gated = can_fuse && tiling_.swap_ab && second.k % kVector == 0;
    if (!gated) work.swiglu_limit = 0;
    const Tensor results = allocate_results((gated ? 1 : 2) * columns, gate_up_.gemm);
    family_.run(call_, gate_up_, tiling_, work);
    moe::activate_and_quantize(call_, params_, dispatch_.row_of_pair, float_rows(results, columns, second.k), gated,
                               activations);
  }

  const DeviceCall& call_;
  const MoeProblem& problem_;
  const MoeParams& params_;
  const GroupedGemm& family_;
  GroupedGemmParams gate_up_;
  GroupedGemmParams down_;
  gemm::ExpertTiling tiling_;
  Tensor lists_;
  moe::Dispatch dispatch_;
};

}  // namespace

void run_moe_chain(const DeviceCall& call, const MoeProblem& problem, const GroupedGemm& family) {
  Chain(call, problem, family).run();
}

}  // namespace narrows
