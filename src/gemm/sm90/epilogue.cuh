// From a tile's sums to results in memory. With the weights on the left, the sums lie transposed.
#pragma once

#include <type_traits>

#include "cuda/pack.cuh"
#include "cuda/swiglu.cuh"
#include "gemm/sm90/sender.cuh"
#include "gemm/sm90/stages.cuh"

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
      store_halves(reader, tile, sums, parity);
    } else if (!kVariant.grouped && block_.tiles().split > 1) {
      store_across_cluster(tile, sums);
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
    if (leads_warpgroup()) cuda::wait_for_store_sources();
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
    warpgroup() == 0 ? cuda::sync_named<1>(cuda::kWarpgroupSize) : cuda::sync_named<2>(cuda::kWarpgroupSize);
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
        cuda::store_matrices<true>(staging_buffer() + chunk * kChunkBytes + offset, matrices[chunk]);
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
    cuda::publish_to_copy_engine();
    sync_warpgroup();
    if (leads_warpgroup()) {
      const cuda::Box box = {&block_.arguments.results, block_.stage_tokens() - tile.tokens + first, column};
      // A long batch's final results would only push the operands out of L2.
      const bool stay = block_.is_gated() || block_.stage_tokens() == kLightGroup;
      cuda::store_box(box, block_.token_end(tile), staging_buffer(), stay ? cuda::Reuse::kLikely : cuda::Reuse::kNone);
      cuda::commit_stores();
    }
    __syncwarp();
  }

  /// Results in 16 bits go to shared memory, from where they leave while the next tile is multiplied.
  __device__ __forceinline__ void store_halves(StageReader<kVariant>& reader, const Tile& tile, const Sums& sums,
                                               uint32_t parity) const {
    const bool is_bfloat16 = block_.params().out_dtype == DType::kBFloat16;
    if constexpr (kVariant.has_sender()) {
      block_.staging_free().wait(parity);
      const Pieces pieces(block_, reader.acquire());
      is_bfloat16 ? hand_over<DType::kBFloat16>(sums, pieces) : hand_over<DType::kFloat16>(sums, pieces);
    } else {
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
    const float2 biases = kVariant.tokens_left ? pair(factors.bias) : float2{};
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
        cuda::store_matrices<!kVariant.tokens_left>(pieces.address(piece) + offsets[i], chunks[piece][i]);
      pieces.announce(piece);
    }
  }

  /// Without a sender, each warpgroup has a staging buffer for all its results, and sends them itself.
  template <DType kType>
  __device__ __forceinline__ void send(const Tile& tile, const Sums& sums) const {
    constexpr int kChunks = kVariant.width / kChunkLines;
    const uint32_t buffer = staging_buffer();
    Chunk chunks[kChunks];
    pack<kType>(sums, 0, chunks);
    drain();
    sync_warpgroup();
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      cuda::store_matrices<!kVariant.tokens_left>(buffer + chunk * kChunkBytes + staging_offset(chunk), chunks[chunk]);
    }
    cuda::publish_to_copy_engine();
    sync_warpgroup();
    if (leads_warpgroup()) {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; chunk += box_chunks(kVariant)) {
        cuda::store_box(result_box(block_, tile, warpgroup(), chunk * kChunkLines), buffer + chunk * kChunkBytes);
      }
      cuda::commit_stores();
    }
    __syncwarp();
  }

  /// The address that this lane gives to store_matrices, from the start of a chunk, in the swizzle of the boxes.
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

  /// A lane's four sums of a patch, and their byte offset in it.
  static __device__ __forceinline__ uint4 patch_words(const Sums& sums, int patch) {
    return {bits_as<uint32_t>(sums[4 * patch]), bits_as<uint32_t>(sums[4 * patch + 1]),
            bits_as<uint32_t>(sums[4 * patch + 2]), bits_as<uint32_t>(sums[4 * patch + 3])};
  }
  static __device__ int patch_offset(int lane) { return lane * 16 + lane / 16 * 64; }

  __device__ int live_patches(const Tile& tile) const {
    return smaller(kPatches, (block_.token_end(tile) - tile.token + kPatchTokens - 1) / kPatchTokens);
  }

  /// For any type and alignment.
  __device__ __forceinline__ void store_by_patches(const Tile& tile, const Sums& sums) const {
    uint8_t* buffer = block_.memory + block_.layout().staging + block_.warp * kPatchBytes;
#pragma unroll 1
    for (int patch = 0; patch < live_patches(tile); ++patch) {
      // Registers have no run-time index.
#pragma unroll
      for (int each = 0; each < kPatches; ++each) {
        cuda::store_shared_if(each == patch, cuda::shared_address(buffer) + patch_offset(block_.lane),
                              patch_words(sums, each));
      }
      __syncwarp();
      finish_patch(tile, patch_rows(), patch, buffer, 1);
      __syncwarp();
    }
  }

  /// The blocks of a split take turns at owning patches, and each sends its sums to their owner's idle stages.
  __device__ __forceinline__ void store_across_cluster(const Tile& tile, const Sums& sums) const {
    const DenseTiles& tiles = block_.tiles();
    const int share = tiles.share(block_.rank);
    const int live = live_patches(tile);
    const int first_owner = block_.warp - tiles.shares.divide(block_.warp) * tiles.split;
    const int first_owned = share - first_owner + (share < first_owner ? tiles.split : 0);
    const int owned = tiles.shares.divide(live - first_owned + tiles.split - 1);
    constexpr int kSumBytes = cuda::kWarpSize * sizeof(uint4);
    if (block_.lane == 0) block_.patches_full().arrive_expecting(owned * (tiles.split - 1) * kSumBytes);
    // A warp has a place for each round of owners and each sender.
    const auto place = [&](int round, int sender) {
      return block_.memory + ((round * kConsumerWarps + block_.warp) * tiles.split + sender) * kPatchBytes;
    };
    __syncwarp();
    cuda::meet_cluster();

    int owner = first_owner;
    int round = 0;
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      if (patch >= live) break;
      const int rank = owner * tiles.pair + (block_.rank & (tiles.pair - 1));
      const uint32_t to = cuda::shared_address(place(round, share)) + patch_offset(block_.lane);
      cuda::store_shared_if(owner == share, to, patch_words(sums, patch));
      if (owner != share) {
        cuda::send_to_block(cuda::address_in_block(to, rank), patch_words(sums, patch),
                            {cuda::address_in_block(block_.patches_full().address, rank)});
      }
      if (++owner == tiles.split) owner = 0;
      if (owner == first_owner) ++round;
    }
    const PatchRows rows = patch_rows();
    __syncwarp();
    block_.patches_full().wait(0);
#pragma unroll(kVariant.width > 32 ? 2 : 1)
    for (int i = 0; i < owned; ++i) finish_patch(tile, rows, first_owned + i * tiles.split, place(i, 0), tiles.split);
  }

  /// In finishing a patch, each lane takes four neighbouring rows of one token.
  struct PatchRows {
    Line factors[4];
  };

  __device__ __forceinline__ PatchRows patch_rows() const {
    const int row = block_.warp * 16 + block_.lane % 4 * 4;
    return {{row_factors(row), row_factors(row + 1), row_factors(row + 2), row_factors(row + 3)}};
  }

  /// Adds `count` consecutive copies of a patch, in the order of K so that runs repeat, and stores the results.
  __device__ __forceinline__ void finish_patch(const Tile& tile, const PatchRows& rows, int patch,
                                               const uint8_t* copies, int count) const {
    const int token = block_.lane / 4;
    const int row = block_.lane % 4 * 4;
    const Sum* first =
        reinterpret_cast<const Sum*>(copies + patch_offset(row % 8 * 4 + token / 2)) + row / 8 * 2 + token % 2;
    Sum totals[4] = {};
#pragma unroll 2
    for (int copy = 0; copy < count; ++copy) {
#pragma unroll
      for (int i = 0; i < 4; ++i) totals[i] += first[copy * (kPatchBytes / 4) + i * 16];
    }
    const float token_scale = block_.factors().token_scale[patch * kPatchTokens + token];
    float values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = result<Wide>(totals[i], rows.factors[i], token_scale);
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
