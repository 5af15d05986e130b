// The producer warps. They gather KV tokens into the pipeline stages as 16-bit values, with zeros for masked tokens. A
// 16-bit cache is copied with cp.async, and a quantized one is dequantized in registers.
#pragma once

#include "cuda/cp_async.cuh"
#include "cuda/shared_memory.cuh"
#include "cuda/sm90/cluster.cuh"
#include "cuda/sm90/mbarrier.cuh"
#include "cuda/sm90/warp_specialization.cuh"
#include "ops/sparse_mla/sm90/kv_dequant.cuh"

namespace narrows::mla::sm90 {

/// A warp loads a subtile of 8 tokens at a time. Each subtile counts as 32 arrivals on the tile's full barrier.
inline constexpr int kSubtileTokens = kWarpSize / kLanesPerToken;
template <class Config>
inline constexpr int kOwnSubtiles = kTileTokens / kSubtileTokens / (Config::kCrossover ? 2 : 1);
/// With crossover, each subtile has one more arrival, which expects the bytes of a subtile from the peer CTA.
template <class Config>
inline constexpr int kProducerArrivals = kOwnSubtiles<Config>*(kWarpSize + (Config::kCrossover ? 1 : 0));

/// kWarps warps take the subtiles round-robin, across tiles. Quantized caches exist only with bfloat16.
template <class Config, int kWarps>
class Producer {
  static constexpr int kSubtilesPerTile = kOwnSubtiles<Config>;
  static constexpr bool kTwoPartStage = Config::kTwoPartStage;
  static_assert(kWarps <= kSubtilesPerTile, "every warp has to see every descriptor");

 public:
  __device__ __forceinline__ explicit Producer(const KernelArgs& args) : args_(args) {}

  __device__ __forceinline__ void run(int warp) const {
    Subtile subtile = read_subtile(warp);
    while (!subtile.flags.has(TileFlags::kStop)) {
      if constexpr (Config::kCrossover) {
        subtile = dequantize_subtiles(subtile);
      } else if (Config::kType == DType::kBFloat16 && subtile.is_quantized()) {
        subtile = dequantize_subtiles(subtile);
      } else {
        subtile =
            read_subtile(subtile.flags.has(TileFlags::kUnaligned) ? copy_unaligned(subtile) : copy_async(subtile));
      }
    }
  }

 private:
  static constexpr int kMaxSubtiles = (kSubtilesPerTile + kWarps - 1) / kWarps;

  struct Subtile {
    uint32_t number;
    TileFlags flags;
    uint32_t stage;
    TokenAddress own;  // Of own_token().

    __device__ __forceinline__ Tile tile() const { return {number / kSubtilesPerTile}; }
    __device__ __forceinline__ int first_token() const {
      return (number % kSubtilesPerTile + (Config::kCrossover ? cluster_rank() * kSubtilesPerTile : 0)) *
             kSubtileTokens;
    }
    __device__ __forceinline__ int own_token() const { return first_token() + lane_index() / kLanesPerToken; }
    __device__ __forceinline__ bool is_quantized() const { return flags.encoding() != CacheEncoding::kPlain; }
  };

  __device__ __forceinline__ static Subtile read_subtile(uint32_t number) {
    Subtile subtile{number};
    subtile.tile().wait(TileBarrier::kDescriptorFull);
    const TileDescriptor& descriptor = subtile.tile().descriptor();
    const uint8_t* token = descriptor.tokens[subtile.own_token()];
    if (token == nullptr) token = reinterpret_cast<const uint8_t*>(kZeroToken);
    return {number,
            descriptor.header.flags,
            descriptor.header.stage,
            {token, token + descriptor.scale_offsets[subtile.own_token()]}};
  }

  __device__ __forceinline__ void wait_for_stage(const Subtile& subtile) const {
    subtile.tile().earlier(args_.plan.shared.stages).wait(TileBarrier::kEmpty);
  }

  __device__ __forceinline__ static void arrive_full(const Subtile& subtile) {
    __syncwarp();
    if (lane_index() == 0) {
      if (kTwoPartStage) subtile.tile().barrier(TileBarrier::kEarlyFull).arrive(kWarpSize);
      subtile.tile().barrier(TileBarrier::kFull).arrive(kWarpSize);
    }
  }

  __device__ __forceinline__ static bool starts_next_tile(uint32_t number) {
    return number % kSubtilesPerTile < kWarps;
  }

  __device__ __forceinline__ Subtile dequantize_subtiles(const Subtile& subtile) const {
    using enum CacheEncoding;
    const CacheEncoding encoding = subtile.flags.encoding();
    if (encoding == kV32Fp8) return dequantize_while<kV32Fp8>(subtile);
    if (encoding == kV4Fp8) return dequantize_while<kV4Fp8>(subtile);
    return encoding == kV41Fp8 ? dequantize_while<kV41Fp8>(subtile) : dequantize_while<kV41Fp4>(subtile);
  }

  /// Dequantizes subtiles until it meets one that is unaligned or in another encoding, and returns that one. The loop
  /// is software-pipelined: a subtile's loads are in flight while the previous one is dequantized.
  template <CacheEncoding kEncoding>
  __device__ __forceinline__ Subtile dequantize_while(Subtile subtile) const {
    TokenFragment incoming{};
    const bool aligned = subtile.flags.is_aligned(kEncoding);
    if (!aligned) load_fragment_unaligned<kEncoding>(incoming, subtile.own);
    load_fragment_if<kEncoding>(aligned, incoming, subtile.own);
    for (bool more = true; more;) {
      const Subtile next = read_subtile(subtile.number + kWarps);
      more = next.flags.is_aligned(kEncoding);
      // A warp can only wait for all its outstanding loads at once, so it waits before it issues the next ones. The
      // stage's address is even, which gives a zero that the compiler cannot know.
      const TokenFragment fragment = wait_for_fragment(incoming, subtile.stage % 2);
      load_fragment_if<kEncoding>(more, incoming, next.own);
      wait_for_stage(subtile);
      dequantize_and_store<kEncoding>(fragment, subtile.stage, subtile.own_token());
      if constexpr (Config::kCrossover) send_to_peer<kEncoding>(fragment, subtile);
      arrive_full(subtile);
      subtile = next;
    }
    return subtile;
  }

  /// Crossover: copies a dequantized subtile to the peer CTA's stage through distributed shared memory, and expects the
  /// bytes of the subtile that comes in return.
  template <CacheEncoding kEncoding>
  __device__ __forceinline__ static void send_to_peer(const TokenFragment& fragment, const Subtile& subtile) {
    const cuda::Mbarrier full_barrier = subtile.tile().barrier(TileBarrier::kFull);
    const cuda::Mbarrier peer_full_barrier{map_to_peer(full_barrier.address)};
    const uint32_t peer_offset = peer_full_barrier.address - full_barrier.address;
    if constexpr (cache_record(kEncoding).dims > kMlaValueDims) {
      // The RoPE box goes from registers. Our probabilities overwrite it, possibly before a bulk copy had read it.
      const uint32_t low = swizzled(subtile.stage + kValueBoxes * kBoxBytes, subtile.own_token(), 2 * lane_in_token());
      cuda::st_async(low + peer_offset, fragment.extra[0], peer_full_barrier);
      cuda::st_async((low ^ 16) + peer_offset, fragment.extra[1], peer_full_barrier);
    }
    cuda::fence_proxy_async();
    __syncwarp();
    const uint32_t first = __shfl_sync(kFullMask, subtile.stage + subtile.first_token() * kBoxRowBytes, 0);
    if (!cuda::elect_one()) return;
#pragma unroll
    for (int box = 0; box < kValueBoxes; ++box) {
      const uint32_t from = first + box * kBoxBytes;
      cuda::bulk_copy_to_cluster(from + peer_offset, from, kSubtileTokens * kBoxRowBytes, peer_full_barrier);
    }
    full_barrier.arrive_and_expect_tx(kSubtileTokens * 2 * cache_record(kEncoding).dims);
  }

  /// Issues cp.async for all of this warp's subtiles of a 16-bit tile, and returns the number of its next subtile.
  /// Eight lanes copy one token, so that each request is a whole 128-byte row of a box.
  __device__ __forceinline__ uint32_t copy_async(const Subtile& subtile) const {
    const auto token_of = [&](int i) {
      return subtile.first_token() + i / 2 * kWarps * kSubtileTokens + i % 2 * 4 + lane_index() / 8;
    };
    const uint8_t* addresses[2 * kMaxSubtiles];
#pragma unroll
    for (int i = 0; i < 2 * kMaxSubtiles; ++i)
      addresses[i] = subtile.tile().descriptor().tokens[token_of(i) % kTileTokens];
    const int chunk = lane_index() % 8;
    const auto copy_boxes = [&](TileBarrier empty_barrier, TileBarrier full_barrier, auto includes) {
      subtile.tile().earlier(args_.plan.shared.stages).wait(empty_barrier);
      uint32_t number = subtile.number;
#pragma unroll
      for (int i = 0; i < 2 * kMaxSubtiles; ++i) {
        if (i % 2 == 0 && i > 0 && starts_next_tile(number)) break;
        const uint32_t to = swizzled(subtile.stage, token_of(i), chunk);
#pragma unroll
        for (int box = 0; box < kMlaMaxDims / kBoxDims; ++box) {
          if (!includes(box) || (box == kValueBoxes && args_.params.problem.dims == kMlaValueDims)) continue;
          cuda::cp_async_16(to + box * kBoxBytes, addresses[i] + 16 * chunk + box * kBoxRowBytes,
                            addresses[i] != nullptr);
        }
        if (i % 2 == 1) {
          cuda::cp_async_mbarrier_arrive(subtile.tile().barrier(full_barrier));
          number += kWarps;
        }
      }
      return number;
    };
    if constexpr (kTwoPartStage)
      copy_boxes(TileBarrier::kEarlyEmpty, TileBarrier::kEarlyFull, [](int box) { return is_early(box); });
    return copy_boxes(TileBarrier::kEmpty, TileBarrier::kFull,
                      [](int box) { return !kTwoPartStage || !is_early(box); });
  }

  /// Copies one subtile of a 16-bit cache that is only 2-byte aligned, through registers. Returns the same.
  __device__ __forceinline__ uint32_t copy_unaligned(const Subtile& subtile) const {
    const auto* token = reinterpret_cast<const uint16_t*>(subtile.tile().descriptor().tokens[subtile.own_token()]);
    wait_for_stage(subtile);
#pragma unroll 1
    for (int chunk = lane_index() % kLanesPerToken; chunk < args_.params.problem.dims / 8; chunk += kLanesPerToken) {
      const uint16_t* from = token + 8 * chunk;
      const auto pair = [&](int i) { return __ldg(from + 2 * i) | uint32_t{__ldg(from + 2 * i + 1)} << 16; };
      cuda::store_shared(swizzled(subtile.stage + chunk / 8 * kBoxBytes, subtile.own_token(), chunk % 8),
                         token == nullptr ? uint4{} : uint4{pair(0), pair(1), pair(2), pair(3)});
    }
    arrive_full(subtile);
    return subtile.number + kWarps;
  }

  const KernelArgs& args_;
};

}  // namespace narrows::mla::sm90
