// Weight absorption and RoPE on any GPU, with mma.sync.
//
// K is a head's width, so short that a pipeline would never fill. The operands go from global memory straight to
// registers, and the warps of a CTA share their tokens through L1. Lane 4r + q loads vector q of every 32 columns of K,
// from both operands alike, so the order within them does not matter.
#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/mma_sync.cuh"
#include "cuda/warp.cuh"
#include "ops/mla_preprocess/cuda/queries.cuh"

namespace narrows {
namespace cuda {
namespace {

constexpr int kThreads = 128;
template <int kTileTokens>
constexpr int kCtasPerSm = kTileTokens == 16 ? 4 : 3;
constexpr int kWarpN = 32;
constexpr int kTileN = kThreads / kWarpSize * kWarpN;
constexpr int kStepK = 32;

struct AbsorbArgs {
  GemmF16Params gemm;
  NormRopeStoreParams rope_store;
  /// blockIdx.x is (head, token tile, N tile), with the last varying fastest.
  FastDivmod n_tiles;
  FastDivmod token_tiles;
  FastDivmod rope_vectors;  // The vectors of eight pairs in a head's rotary part.
};

struct Tile {
  int head;
  int first_token;
  int tokens;
  int n_tile;
};

/// The N tiles of a head and token tile divide its RoPE pairs.
template <DType kType, DType kTables>
__device__ __forceinline__ void rotate(const AbsorbArgs& args, const Tile& tile) {
  const int vectors = args.rope_vectors.value();
#pragma unroll 1
  for (int index = tile.n_tile * kThreads + threadIdx.x; index < tile.tokens * vectors;
       index += args.n_tiles.value() * kThreads) {
    const int token = args.rope_vectors.divide(index);
    rotate_query<kType, kTables>(args.rope_store, tile.first_token + token, tile.head,
                                 (index - token * vectors) * kVector);
  }
}

template <DType kType, int kTileTokens>
__global__ void __launch_bounds__(kThreads, kCtasPerSm<kTileTokens>)
    absorb_kernel(const __grid_constant__ AbsorbArgs args) {
  const GemmF16Params& gemm = args.gemm;
  pdl_launch_dependents();
  const int head_and_tokens = args.n_tiles.divide(blockIdx.x);
  const int head = args.token_tiles.divide(head_and_tokens);
  const int first_token = (head_and_tokens - head * args.token_tiles.value()) * kTileTokens;
  const Tile tile{head, first_token, min(static_cast<int>(gemm.tokens) - first_token, kTileTokens),
                  static_cast<int>(blockIdx.x) - head_and_tokens * args.n_tiles.value()};
  const int lane = threadIdx.x % kWarpSize;
  const int k = static_cast<int>(gemm.k);
  const int first_column = tile.n_tile * kTileN + threadIdx.x / kWarpSize * kWarpN;
  const bool has_columns = first_column < gemm.n;
  const uint16_t* weights = gemm.weights + (head * gemm.n + first_column) * k;
  constexpr int kLineElements = 64;
  for (int at = lane * kLineElements; has_columns && at < kWarpN * k; at += kWarpSize * kLineElements)
    prefetch_to_l2(weights + at);
  pdl_wait();
  args.rope_store.rope.cos.dtype == DType::kFloat32 ? rotate<kType, DType::kFloat32>(args, tile)
                                                    : rotate<kType, kType>(args, tile);
  if (!has_columns) return;

  const int64_t token_stride = gemm.batches * gemm.x_width;
  const uint16_t* x = static_cast<const uint16_t*>(gemm.x) + first_token * token_stride + head * gemm.x_width;
  float acc[kTileTokens / 16][kWarpN / 8][4] = {};
#pragma unroll(kTileTokens == 16 ? 2 : 1)
  for (int step = 0; step < k; step += kStepK) {
    const int column = step + lane % 4 * kVector;
    uint4 b[kWarpN / 8];
#pragma unroll
    for (int j = 0; j < kWarpN / 8; ++j)
      b[j] = __ldcg(reinterpret_cast<const uint4*>(weights + (8 * j + lane / 4) * k + column));
#pragma unroll
    for (int i = 0; i < kTileTokens / 16; ++i) {
      // Rows past the last token repeat it, and their results are not stored.
      const auto load = [&](int row) {
        return *reinterpret_cast<const uint4*>(x + min(16 * i + row, tile.tokens - 1) * token_stride + column);
      };
      const uint4 upper = load(lane / 4), lower = load(lane / 4 + 8);
      const uint32_t a[2][4] = {{upper.x, lower.x, upper.y, lower.y}, {upper.z, lower.z, upper.w, lower.w}};
#pragma unroll
      for (int j = 0; j < kWarpN / 8; ++j) {
        const uint32_t words[] = {b[j].x, b[j].y, b[j].z, b[j].w};
        mma_m16n8k16<kType>(acc[i][j], a[0], words);
        mma_m16n8k16<kType>(acc[i][j], a[1], words + 2);
      }
    }
  }

  // With F16Layout::kShuffledRows, a thread's accumulators in a row are eight consecutive columns.
  const float reciprocal = gemm.out_scales == nullptr ? 0 : 1 / gemm.out_scales[head];
#pragma unroll
  for (int i = 0; i < kTileTokens / 8; ++i) {
    const int token = 8 * i + lane / 4;
    if (token >= tile.tokens) break;
    Vec8 values;
    values.update([&](float, int column) { return acc[i / 2][column / 2][i % 2 * 2 + column % 2]; });
    const int64_t row = (first_token + token) * gemm.batches + head;
    store_absorbed<kType>(gemm, values, row * gemm.out_width + first_column + lane % 4 * kVector, reciprocal);
  }
}

template <int kTileTokens>
void launch_absorb(const DeviceCall& call, const GemmF16Params& gemm, const NormRopeStoreParams& rope_store) {
  const int64_t n_tiles = ceil_div(gemm.n, kTileN);
  const int64_t token_tiles = ceil_div(gemm.tokens, kTileTokens);
  launch(
      gemm.dtype == DType::kBFloat16 ? absorb_kernel<DType::kBFloat16, kTileTokens>
                                     : absorb_kernel<DType::kFloat16, kTileTokens>,
      {.blocks = gemm.batches * token_tiles * n_tiles, .threads = kThreads, .blocks_per_sm = kCtasPerSm<kTileTokens>},
      call.stream(),
      AbsorbArgs{gemm, rope_store, FastDivmod(static_cast<int>(n_tiles)), FastDivmod(static_cast<int>(token_tiles)),
                 FastDivmod(static_cast<int>(rope_store.columns / 2 / kVector))});
}

}  // namespace
}  // namespace cuda

void absorb_cuda(const DeviceCall& call, const GemmF16Params& gemm, const NormRopeStoreParams& rope_store) {
  // The large tile reads the weights less often, but leaves SMs idle unless there are many tokens.
  (gemm.tokens > 128 ? cuda::launch_absorb<64> : cuda::launch_absorb<16>)(call, gemm, rope_store);
}

}  // namespace narrows
