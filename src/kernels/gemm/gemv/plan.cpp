#include "kernels/gemm/gemv/plan.h"

#include <algorithm>
#include <bit>

#include "narrows/tensor.h"

namespace narrows::gemm::gemv {
namespace {

constexpr int kFloatBytes = 4;
constexpr int kMinStages = 2;
/// The weights that an SM has in flight.
constexpr int kPipelineBytes = 64 << 10;

int aligned(int64_t bytes) { return static_cast<int>(round_up(bytes, 128)); }

/// For so many stages, in which `warps` warps have a K block each.
SharedLayout arrange_shared(const GemmParams& params, const Plan& plan, const CtaWork& work, int warps, int stages) {
  const FormatTraits traits = traits_of(params.b.format);
  const int64_t columns = int64_t{plan.k_blocks.value()} * kBlockK;
  const int rows = warps * kStripRows;
  SharedLayout layout;
  layout.stage_scales = rows * kBlockK * traits.weight_bits / 8;
  layout.stage_bytes =
      layout.stage_scales +
      aligned(traits.block_scaled ? rows * kFloatBytes : ceil_div(rows, kFragmentTile) * plan.group_bytes);
  layout.tokens = stages * layout.stage_bytes;
  // An MMA reads more tokens than there are, and their scales too.
  const int64_t first_token_bytes = columns * traits.token_bytes / kChunkBytes * plan.chunk_stride;
  const int64_t token_bytes = first_token_bytes + (work.tokens - 1) * plan.token_stride + kMaxTokens * kChunkBytes;
  const int64_t scale_rows = (traits.block_scaled ? plan.k_blocks.value() : 1) + 1;
  layout.token_scales = layout.tokens + aligned(token_bytes);
  layout.channel_scales = layout.token_scales + aligned(scale_rows * kMaxTokens * kFloatBytes);
  layout.strip_states = layout.channel_scales + aligned(work.strips * kStripRows * kFloatBytes);
  layout.reduction = layout.strip_states + kMaxStrips * kStripStateBytes;
  layout.scratch = layout.reduction + aligned(kThreads * kFloatBytes);
  const int64_t floats = params.quantizes_a ? work.tokens * columns * size_of(params.a_dtype) : 0;
  const int64_t accumulators = int64_t{work.strips + warps} * work.strip_tokens * kStripRows * kFloatBytes;
  layout.end = layout.scratch + aligned(std::max(floats, accumulators));
  return layout;
}

void describe_weight(const PackedMatrix& b, Plan& plan) {
  plan.row_chunks = b.row_bytes / kChunkBytes;
  if (b.group_size == 0) return;
  // A strip has as many rows as a chunk has bytes.
  const int64_t groups = ceil_div(kBlockK, b.group_size);
  plan.scale_chunks = groups * scale_bytes(b.group_scale_type);
  plan.group_chunks = groups * b.group_bytes();
  plan.tile_group_chunks = b.groups * b.group_bytes() * (kFragmentTile / kChunkBytes);
  plan.group_bytes = group_bytes_in_k_block(b);
  plan.group_shift = b.group_size > kBlockK ? 1 : 0;
}

}  // namespace

std::string_view unsupported_weight_reason(const GemmParams& params) {
  if (!params.b_is_packed || traits_of(params.b.format).is_unquantized) return "it needs a packed, quantized weight";
  if (params.n * params.b.row_bytes > kMaxWeightBytes) return "a weight may have at most 16 GiB";
  if (params.n % kStripRows != 0 || params.k % kChunkBytes != 0) return "N and K must be multiples of 16";
  return "";
}

std::optional<Plan> make_plan(const GemmParams& params, const cuda::DeviceProps& gpu, const CtaWork& work) {
  if (params.k * work.tokens > gpu.shared_bytes) return std::nullopt;
  Plan plan;
  plan.k_blocks = FastDivmod(static_cast<int>(ceil_div(params.k, kBlockK)));
  const int blocks = work.strips * plan.k_blocks.value();
  const int run = static_cast<int>(work.may_split_k ? ceil_div(blocks, kWarps)
                                                    : ceil_div(work.strips, kWarps) * plan.k_blocks.value());
  const int warps = static_cast<int>(round_up(ceil_div(blocks, run), work.warps_in_step));
  plan.warp_k_blocks = FastDivmod(run);
  describe_weight(params.b, plan);
  plan.strip_tokens = work.strip_tokens;
  plan.token_warp_shift = std::countr_zero(kWarps / std::bit_ceil(static_cast<unsigned>(work.tokens)));
  // Both layouts avoid bank conflicts. cp.async is several times slower unless whole lines stay together.
  if (work.warps_in_step > 1) {
    plan.chunk_stride = (work.tokens | 1) * kChunkBytes;
    plan.token_stride = kChunkBytes;
  } else {
    plan.chunk_stride = kChunkBytes;
    plan.token_stride = plan.k_blocks.value() * kBlockK * traits_of(params.b.format).token_bytes;
    plan.swizzle = 7;
  }

  // Two stages of eight-bit weights cannot keep DRAM busy for long.
  const int stage_weights = arrange_shared(params, plan, work, warps, 1).stage_scales;
  const bool is_long = traits_of(params.b.format).weight_bits == 8 && run * stage_weights > 4 * kPipelineBytes;
  const int wanted = ((is_long ? 2 : 1) * kPipelineBytes + stage_weights / 2) / stage_weights;
  plan.stages = std::clamp(std::min(wanted, run), kMinStages, kMaxStages);
  const auto fits = [&](int bytes) { return arrange_shared(params, plan, work, warps, plan.stages).end <= bytes; };
  while (plan.stages > kMinStages && !fits(gpu.shared_bytes)) --plan.stages;
  if (!fits(gpu.shared_bytes)) return std::nullopt;
  plan.early_stages = work.starts_early ? plan.stages : 0;
  plan.shared = arrange_shared(params, plan, work, warps, plan.stages);
  return plan;
}

}  // namespace narrows::gemm::gemv
