// From a tile's sums to results in memory. With the weights on the left, the sums lie transposed.
#pragma once

#include <type_traits>

#include "cuda/convert.cuh"
#include "cuda/global_memory.cuh"
#include "cuda/math.cuh"
#include "cuda/named_barrier.cuh"
#include "cuda/shared_memory.cuh"
#include "cuda/sm90/mbarrier.cuh"
#include "cuda/sm90/stmatrix.cuh"
#include "cuda/sm90/tma.cuh"
#include "cuda/warp.cuh"
#include "kernels/gemm/sm90/experts/codes.cuh"
#include "kernels/gemm/sm90/sender.cuh"
#include "kernels/gemm/sm90/stages.cuh"

namespace narrows::sm90 {

template <Variant kVariant, class Sum>
class Epilogue {
 public:
  using Sums = Sum[kVariant.width / 2];

  __device__ explicit Epilogue(const Block<kVariant>& block) : block_(block) {}

  /// `parity` is that of the number of this block's tiles so far.
  __device__ __forceinline__ void store(StageReader<kVariant>& reader, const Tile& tile, const Sums& sums,
                                        uint32_t& parity) const {
    block_.factors_full().wait(parity);
    parity ^= 1;
    if constexpr (kVariant.tokens_left) {
      block_.writes_codes() ? store_codes(block_, tile, sums) : store_halves(reader, tile, sums, parity);
    } else if (block_.layout().staging_chunks == 0) {
      store_by_patches(tile, sums);
    } else if constexpr (kVariant.grouped) {
      block_.is_gated() ? store_group<kVariant.can_gate()>(tile, sums) : store_group<false>(tile, sums);
    } else {
      store_halves(reader, tile, sums, parity);
    }
    __syncwarp();
    if (block_.lane == 0) block_.factors_free().arrive();
  }

  /// Shared memory must outlive the copies that read it.
  __device__ void drain() const {
    if (leads_warpgroup()) cuda::tma_store_wait();
  }

 private:
  static constexpr int kPatches = kVariant.width / kPatchTokens;

  /// The factors of a weight row. A token has only the scale.
  struct Line {
    float scale;
    float bias;
    int32_t zero_point_term;
  };

  __device__ Line row_factors(int row) const {
    const Factors<kVariant>& factors = block_.factors();
    return {factors.row_scale[row], kVariant.grouped ? -0.0F : factors.bias[row], factors.zero_point_term[row]};
  }

  template <bool kLeft>
  __device__ Line line(int index) const {
    return kLeft == kVariant.tokens_left ? Line{block_.factors().token_scale[index], 0, 0} : row_factors(index);
  }

  /// `Integer` is wide enough for a sum less its zero-point term.
  template <class Integer>
  static __device__ __forceinline__ float result(Sum sum, const Line& row, float token_scale) {
    if constexpr (kVariant.kind == GemmKind::kFp8Block) {
      return sum + row.bias;
    } else if constexpr (std::is_same_v<Sum, float>) {
      return fmaf(sum * row.scale, token_scale, row.bias);
    } else {
      Integer exact = static_cast<int32_t>(sum);
      if constexpr (kVariant.has_zero_point()) exact -= row.zero_point_term;
      return fmaf(static_cast<float>(exact) * row.scale, token_scale, row.bias);
    }
  }
  using Wide = std::conditional_t<kVariant.has_zero_point(), int64_t, int32_t>;

  __device__ int warpgroup() const { return block_.warp / 4; }
  __device__ bool leads_warpgroup() const { return block_.warp % 4 == 0 && block_.lane == 0; }
  __device__ void sync_warpgroup() const {
    warpgroup() == 0 ? cuda::named_barrier_sync<1>(cuda::kWarpgroupSize)
                     : cuda::named_barrier_sync<2>(cuda::kWarpgroupSize);
  }

  __device__ uint32_t staging_buffer() const {
    return cuda::shared_address(block_.memory) + block_.layout().staging +
           warpgroup() * block_.layout().staging_chunks * kChunkBytes;
  }

  /// As store_halves, for a group, in one box for each pass. If kGated, a thread's two rows are a gate and its up
  /// projection, and a warpgroup has 32 results for each token.
  template <bool kGated>
  __device__ __forceinline__ void store_group(const Tile& tile, const Sums& sums) const {
    constexpr int kTokensAtOnce = kGated ? 2 * kChunkLines : kChunkLines;
    constexpr int kChunks = kGroupPassTokens / kChunkLines;
    const Line rows[2] = {row_factors(block_.own_left()), row_factors(block_.own_left() + 8)};
    const int offset = kGated ? block_.lane * 64 + ((block_.warp ^ block_.lane / 2) & 3) * 16 : staging_offset(0);
#pragma unroll
    for (int first = 0; first < kVariant.width; first += kChunks * kTokensAtOnce) {
      // The arithmetic runs while the previous box is still leaving.
      uint32_t matrices[kChunks][4] = {};
#pragma unroll
      for (int token = 0; token < kChunks * kTokensAtOnce && first + token < kVariant.width; token += 8) {
        pack_eight<kGated>(sums, first + token, rows,
                           &matrices[token / kTokensAtOnce][token % kTokensAtOnce * 4 / kTokensAtOnce]);
      }
      drain();
      sync_warpgroup();
#pragma unroll
      for (int chunk = 0; chunk < kChunks && first + chunk * kTokensAtOnce < kVariant.width; ++chunk) {
        cuda::stmatrix_x4<true>(staging_buffer() + chunk * kChunkBytes + offset, matrices[chunk]);
      }
      send_window(tile, first, (tile.row + warpgroup() * kWarpgroupLines) >> (kGated ? 1 : 0));
    }
  }

  /// A thread's results among the eight tokens from `first` on: one word if kGated, and otherwise one for each row.
  template <bool kGated>
  __device__ __forceinline__ void pack_eight(const Sums& sums, int first, const Line (&rows)[2],
                                             uint32_t* words) const {
    const float2 scales = reinterpret_cast<const float2*>(block_.factors().token_scale + first)[block_.lane & 3];
    float values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      values[i] = result<int32_t>(sums[first / 2 + i], rows[i / 2], i % 2 == 0 ? scales.x : scales.y);
    if constexpr (kGated) {
      const float limit = block_.arguments.experts.work.swiglu_limit;
      values[0] = cuda::swiglu(values[0], values[2], limit);
      values[1] = cuda::swiglu(values[1], values[3], limit);
    } else {
      words[1] = cuda::pack_pair(block_.params().out_dtype, values[2], values[3]);
    }
    words[0] = cuda::pack_pair(block_.params().out_dtype, values[0], values[1]);
  }

  /// Sends the staged results of a group's tokens from `first` on. See make_result_map.
  __device__ __forceinline__ void send_window(const Tile& tile, int first, int column) const {
    cuda::fence_proxy_async();
    sync_warpgroup();
    if (leads_warpgroup()) {
      const cuda::Box box = {&block_.arguments.results, block_.stage_tokens() - tile.tokens + first, column};
      // A long batch's final results would only push the operands out of L2.
      const bool stay = block_.is_gated() || block_.stage_tokens() == kLightGroup;
      cuda::tma_store(box, block_.token_end(tile), staging_buffer(),
                      stay ? cuda::CacheHint::kEvictNormal : cuda::CacheHint::kEvictFirst);
      cuda::tma_store_commit();
    }
    __syncwarp();
  }

  /// Results in 16 bits go to shared memory, from where they leave while the next tile is multiplied.
  __device__ __forceinline__ void store_halves(StageReader<kVariant>& reader, const Tile& tile, const Sums& sums,
                                               uint32_t parity) const {
    const bool is_bfloat16 = block_.params().out_dtype == DType::kBFloat16;
    if constexpr (kVariant.has_sender()) {
      if (!kVariant.can_split() || block_.tiles().split == 1) {
        block_.staging_free().wait(parity);
        const Pieces pieces(block_, reader.acquire());
        return is_bfloat16 ? hand_over<DType::kBFloat16>(sums, pieces) : hand_over<DType::kFloat16>(sums, pieces);
      }
    }
    if constexpr (!kVariant.has_sender() || kVariant.can_split()) {
      is_bfloat16 ? send<DType::kBFloat16>(tile, sums) : send<DType::kFloat16>(tile, sums);
    }
  }

  /// Matrix i has the left lines from 8 (i % 2) on and the right lines from 8 (i / 2) on.
  using Chunk = uint32_t[4];

  /// The results of the right lines from `first` on.
  template <DType kType, int kChunks>
  __device__ __forceinline__ void pack(const Sums& sums, int first, Chunk (&chunks)[kChunks]) const {
    const Line left[2] = {line<true>(block_.own_left()), line<true>(block_.own_left() + 8)};
#pragma unroll
    for (int eighth = 0; eighth < 2 * kChunks; ++eighth) {
      Line right[2];
      read_right_lines(first + 8 * eighth, right);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto value = [&](int second) {
          const Sum sum = sums[first / 2 + 4 * eighth + 2 * half + second];
          return kVariant.tokens_left ? result<int32_t>(sum, right[second], left[half].scale)
                                      : result<int32_t>(sum, left[half], right[second].scale);
        };
        chunks[eighth / 2][eighth % 2 * 2 + half] = cuda::pack_pair(kType, value(0), value(1));
      }
    }
  }

  /// This thread's two among the eight from `first` on.
  __device__ __forceinline__ void read_right_lines(int first, Line (&lines)[2]) const {
    const Factors<kVariant>& factors = block_.factors();
    const auto pair = [&](const auto* values) {
      return reinterpret_cast<const float2*>(values + first)[block_.lane & 3];
    };
    const float2 scales = pair(kVariant.tokens_left ? factors.row_scale : factors.token_scale);
    const float2 biases = kVariant.tokens_left && !kVariant.grouped ? pair(factors.bias) : float2{-0.0F, -0.0F};
    const float2 terms = kVariant.tokens_left ? pair(factors.zero_point_term) : float2{};
    lines[0] = {scales.x, biases.x, bits_as<int32_t>(terms.x)};
    lines[1] = {scales.y, biases.y, bits_as<int32_t>(terms.y)};
  }

  template <DType kType>
  __device__ __forceinline__ void hand_over(const Sums& sums, const Pieces<kVariant>& pieces) const {
    constexpr int kCount = Pieces<kVariant>::kCount;
    const int offsets[2] = {2 * warpgroup() * kChunkBytes + staging_offset(0),
                            (2 * warpgroup() + 1) * kChunkBytes + staging_offset(1)};
    // No load may pass a store, so each piece's factors are read before the previous piece is written.
    Chunk chunks[kCount][2];
    pack<kType>(sums, 0, chunks[0]);
#pragma unroll
    for (int piece = 0; piece < kCount; ++piece) {
      if (piece + 1 < kCount) pack<kType>(sums, pieces.first_line(piece + 1), chunks[piece + 1]);
#pragma unroll
      for (int i = 0; i < 2; ++i)
        cuda::stmatrix_x4<!kVariant.tokens_left>(pieces.address(piece) + offsets[i], chunks[piece][i]);
      pieces.announce(piece);
    }
  }

  /// Without a sender, each warpgroup has a staging buffer for all its results, and sends them itself.
  template <DType kType>
  __device__ __forceinline__ void send(const Tile& tile, const Sums& sums) const {
    constexpr int kBoxChunks = box_chunks(kVariant);
    constexpr int kBoxLines = kBoxChunks * kChunkLines;
    constexpr int kBoxes = ceil_div(kVariant.width, kBoxLines);
    // The last box of an odd width overlaps the one before it.
    const auto first_line = [](int box) { return smaller(box * kBoxLines, kVariant.width - kBoxLines); };
    const uint32_t buffer = staging_buffer();
    Chunk chunks[kBoxes][kBoxChunks];
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) pack<kType>(sums, first_line(box), chunks[box]);
    drain();
    sync_warpgroup();
#pragma unroll
    for (int chunk = 0; chunk < kBoxes * kBoxChunks; ++chunk) {
      cuda::stmatrix_x4<!kVariant.tokens_left>(buffer + chunk * kChunkBytes + staging_offset(chunk),
                                               chunks[chunk / kBoxChunks][chunk % kBoxChunks]);
    }
    cuda::fence_proxy_async();
    sync_warpgroup();
    if (leads_warpgroup()) {
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        cuda::tma_store(result_box(block_, tile, warpgroup(), first_line(box)),
                        buffer + box * kBoxChunks * kChunkBytes);
      }
      cuda::tma_store_commit();
    }
    __syncwarp();
  }

  /// The address that this lane gives to stmatrix_x4, from the start of a chunk, in the swizzle of the boxes.
  __device__ __forceinline__ int staging_offset(int chunk) const {
    const int matrix = block_.lane / 8;
    const int line = block_.lane % 8;
    if constexpr (kVariant.tokens_left) {
      // Two chunks lie side by side in a box of 64 tokens by 64 bytes.
      const int token = block_.warp % 4 * 16 + matrix % 2 * 8 + line;
      return token * 64 + ((chunk % 2 * 2 + matrix / 2) ^ line / 2) * 16 - chunk % 2 * kChunkBytes;
    } else {
      return (matrix / 2 * 8 + line) * cuda::kSwizzleBytes + ((block_.warp % 4 * 2 + matrix % 2) ^ line) * 16;
    }
  }

  /// The byte offset of a lane's four sums in a patch.
  static __device__ int patch_offset(int lane) { return lane * 16 + lane / 16 * 64; }

  __device__ int live_patches(const Tile& tile) const {
    return smaller(kPatches, (block_.token_end(tile) - tile.token + kPatchTokens - 1) / kPatchTokens);
  }

  /// For any type and alignment.
  __device__ __forceinline__ void store_by_patches(const Tile& tile, const Sums& sums) const {
    uint8_t* buffer = block_.memory + block_.layout().staging + block_.warp * kPatchBytes;
    int lane = block_.lane;
    // Or the compiler keeps this path's addresses in registers during the products, and two blocks have none to spare.
    if constexpr (kVariant.is_light()) asm volatile("" : "+r"(lane));
#pragma unroll 1
    for (int patch = 0; patch < live_patches(tile); ++patch) {
      // Registers have no run-time index.
#pragma unroll
      for (int each = 0; each < kPatches; ++each) {
        cuda::store_shared_if(each == patch, cuda::shared_address(buffer) + patch_offset(lane),
                              four_sums(sums + 4 * each));
      }
      __syncwarp();
      finish_patch(tile, patch, lane, buffer);
      __syncwarp();
    }
  }

  /// Each lane takes four neighbouring rows of one token.
  __device__ __forceinline__ void finish_patch(const Tile& tile, int patch, int lane, const uint8_t* buffer) const {
    const int token = lane / 4;
    const int row = lane % 4 * 4;
    const Sum* first =
        reinterpret_cast<const Sum*>(buffer + patch_offset(row % 8 * 4 + token / 2)) + row / 8 * 2 + token % 2;
    const float token_scale = block_.factors().token_scale[patch * kPatchTokens + token];
    float values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      values[i] = result<Wide>(first[i * 16], row_factors(block_.warp * 16 + row + i), token_scale);
    if (kVariant.grouped && patch * kPatchTokens + token >= tile.tokens) return;
    store_four(tile.token + patch * kPatchTokens + token, tile.row + block_.warp * 16 + row, values);
  }

  __device__ __forceinline__ void store_four(int token, int row, const float (&values)[4]) const {
    const GemmParams& params = block_.params();
    if (token >= params.m) return;
    const int64_t index = token * params.n + row;
    if (row + 4 > params.n || params.n % 4 != 0 || !is_aligned(params.out, sizeof(float4))) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (row + i < params.n) store_float(params.out, params.out_dtype, index + i, values[i]);
      }
    } else if (params.out_dtype == DType::kFloat32) {
      static_cast<float4*>(params.out)[index / 4] = {values[0], values[1], values[2], values[3]};
    } else {
      static_cast<uint2*>(params.out)[index / 4] = {cuda::pack_pair(params.out_dtype, values[0], values[1]),
                                                    cuda::pack_pair(params.out_dtype, values[2], values[3])};
    }
  }

  const Block<kVariant>& block_;
};

}  // namespace narrows::sm90
