#include "kernels/gemm/sm90/plan.h"

#include <algorithm>

namespace narrows::gemm::sm90 {
namespace {

constexpr int kMaxStages = 24;
constexpr int kMaxClusterSize = 8;
/// Left free beside two CTAs, or a split-K one, for a CTA of the activation quantizer.
constexpr int kQuantizerBytes = 2048;

int count(int64_t size, int64_t step) { return static_cast<int>(ceil_div(size, step)); }

int stage_scale_bytes(const GemmParams& params, const FormatTraits& traits, int tokens) {
  if (traits.block_scaled) return (tokens + kMaxWeightScales) * 4;
  return group_bytes_in_k_block(params.b);
}

TileScheduler schedule(const GemmParams& params, const cuda::DeviceProps& gpu, const KernelConfig& config,
                       const TileConfig& tile) {
  return schedule_dense({.tile_channels = config.channels(),
                         .tile_tokens = config.tokens(),
                         .multicast = tile.multicast,
                         .multicast_weights = !config.swap_ab,
                         .split_k = tile.split_k},
                        {params.m, params.n, params.k}, gpu.sm_count * tile.ctas_per_sm, tile.stream_k);
}

int shared_budget(const cuda::DeviceProps& gpu, const TileConfig& tile) {
  if (tile.ctas_per_sm == 1) return gpu.shared_bytes - (tile.split_k > 1 ? kQuantizerBytes : 0);
  return (gpu.shared_bytes - cuda::DeviceProps::kReservedBytes - kQuantizerBytes) / 2;
}

/// Converts the whole GPU's byte counts in `tile` to one CTA's.
void plan_overlap(const GemmParams& params, const KernelConfig& config, const TileConfig& tile, Plan& plan) {
  const TileScheduler& scheduler = plan.scheduler;
  // CTAs that differ only in their tokens read the same weights, and count once.
  const int64_t readers =
      ceil_div(int64_t{scheduler.clusters} * scheduler.cluster_size(), ceil_div(params.m, scheduler.tile_tokens));
  plan.prefetch_bytes = count(tile.prefetch_bytes, readers);
  if (!tile.pdl_lead_bytes) return;
  const int64_t k_block_bytes = readers * scheduler.tile_channels * config.weight_row_bytes();
  const int64_t fewest =
      tile.stream_k ? scheduler.stream_k : scheduler.waves() * (scheduler.k_blocks / scheduler.split_k);
  const int64_t k_blocks = fewest - *tile.pdl_lead_bytes / k_block_bytes;
  plan.pdl_trigger = static_cast<int>(std::clamp<int64_t>(k_blocks, 1, INT32_MAX));
}

bool is_compiled(const PackedMatrix& b, const TileConfig& tile) {
  const FormatPolicy& policy = policy_of(b.format);
  if (b.group_size < kBlockK && tile.block_n > policy.small_groups_block_n) return false;
  return std::any_of(policy.dense.begin(), policy.dense.end(), [&](const CompiledTile& compiled) {
    return compiled.block_n == tile.block_n && compiled.swap_ab == tile.swap_ab;
  });
}

bool allows_stream_k(const GemmParams& params, const KernelConfig& config, const TileConfig& tile) {
  return config.can_stream_k() && tile.multicast * tile.split_k == 1 &&
         stream_k_can_count(config.channels(), config.tokens(), {params.m, params.n, params.k});
}

}  // namespace

bool can_store_by_tma(const GemmParams& params) {
  return params.out_dtype != DType::kFloat32 && params.n % 8 == 0 && is_aligned(params.out, 16) &&
         (params.a_zero_point == nullptr || params.k <= kMaxInt8K / 2);
}

bool allows_unswapped(const GemmParams& params) {
  return can_store_by_tma(params) && !params.b.has_block_scales_by_row();
}

SharedLayout arrange_shared(const GemmParams& params, const cuda::DeviceProps& gpu, const TileConfig& tile,
                            const TileScheduler& scheduler, const KernelConfig& config) {
  SharedLayout shared;
  shared.stage_bytes =
      scheduler.tile_channels * config.weight_row_bytes() + scheduler.tile_tokens * config.token_row_bytes();
  shared.scale_bytes = stage_scale_bytes(params, config.traits, scheduler.tile_tokens);
  const bool by_tma = can_store_by_tma(params);
  const int chunk_multiple = tile.swap_ab ? 1 : kSubtileN / kChunkN;
  shared.staging_chunks = by_tma ? count(tile.block_n / kChunkN, chunk_multiple) * chunk_multiple : 0;
  const int output_bytes = by_tma ? 2 * shared.staging_chunks * kChunkBytes : kConsumerWarps * kFragmentBytes;
  int staging_bytes = output_bytes;
  if (tile.split_k > 1) {
    staging_bytes = 0;  // After the CTA's one tile, the stages hold the other partitions' accumulators and the output.
  } else if (by_tma && config.has_store_warp()) {
    staging_bytes = std::max(count_subtiles(tile.block_n) - shared.stage_bytes / kSubtileBytes, 0) * kSubtileBytes;
  }
  const int epilogue_scale_bytes = (3 * scheduler.tile_channels + scheduler.tile_tokens) * 4;
  constexpr int kBarrierPairBytes = 16;
  const int queue_bytes = config.grouped ? kTileQueueBytes : 0;
  const int room =
      shared_budget(gpu, tile) - staging_bytes - epilogue_scale_bytes - 2 * kBarrierPairBytes - queue_bytes;
  shared.stages = std::min(room / (shared.stage_bytes + shared.scale_bytes + kBarrierPairBytes),
                           static_cast<int>(std::clamp<int64_t>(scheduler.cta_k_blocks(), 2, kMaxStages)));
  const int pipeline_bytes = shared.stages * shared.stage_bytes;
  shared.staging = tile.split_k > 1 ? (tile.split_k - 1) * partial_tile_bytes(tile.block_n) : pipeline_bytes;
  shared.scales = std::max(pipeline_bytes, shared.staging + (tile.split_k > 1 ? output_bytes : staging_bytes));
  shared.epilogue_scales = shared.scales + shared.stages * shared.scale_bytes;
  shared.barriers = shared.epilogue_scales + epilogue_scale_bytes;
  shared.tile_queue = shared.barriers + (shared.stages + 2) * kBarrierPairBytes;
  shared.end = shared.tile_queue + queue_bytes;
  shared.stages = std::min(shared.stages, tile.max_stages.value_or(kMaxStages));
  return shared;
}

std::optional<Plan> make_plan(const GemmParams& params, const cuda::DeviceProps& gpu, const TileConfig& tile) {
  Plan plan;
  plan.kernel = {params.b.format, tile.block_n, tile.swap_ab};
  const KernelConfig config = configure(plan.kernel);
  if (!is_compiled(params.b, tile) || (tile.ctas_per_sm > 1 && !config.fits_two_ctas()) ||
      (!tile.swap_ab && !allows_unswapped(params)) || (tile.split_k > 1 && !config.can_split_k()) ||
      tile.multicast * tile.split_k > kMaxClusterSize || tile.split_k > count(params.k, kBlockK) ||
      (tile.stream_k && !allows_stream_k(params, config, tile))) {
    return std::nullopt;
  }
  plan.scheduler = schedule(params, gpu, config, tile);
  plan.shared = arrange_shared(params, gpu, tile, plan.scheduler, config);
  plan_overlap(params, config, tile, plan);
  // A consumer holds one stage while it waits for the next, or two in run_converting_loop.
  const bool holds_two = config.traits.converts_weights && config.traits.needs_promotion;
  const int fewest_stages = holds_two && plan.scheduler.cta_k_blocks() > 2 ? 3 : 2;
  if (plan.shared.stages < fewest_stages || plan.shared.end > shared_budget(gpu, tile)) return std::nullopt;
  return plan;
}

}  // namespace narrows::gemm::sm90
