// The epilogue: scales the accumulators, adds the bias and stores the tile. With A and B swapped, an accumulator's rows
// are output channels and its columns tokens, so the tile is transposed on its way out. There are four paths:
//
//   store_by_tma         16-bit output: stmatrix to shared memory, then TMA, from the store warp if there is one
//   store_grouped        the same for a swapped grouped GEMM, with SwiGLU if asked
//   store_swiglu_codes   SwiGLU and FP8 quantization, for an unswapped grouped GEMM
//   store_generic        any output type and alignment, with plain stores
#pragma once

#include <type_traits>

#include "cuda/convert.cuh"
#include "cuda/global_memory.cuh"
#include "cuda/math.cuh"
#include "cuda/named_barrier.cuh"
#include "cuda/registers.cuh"
#include "cuda/shared_memory.cuh"
#include "cuda/sm90/mbarrier.cuh"
#include "cuda/sm90/stmatrix.cuh"
#include "cuda/sm90/tma.cuh"
#include "cuda/warp.cuh"
#include "kernels/gemm/cuda/scale_result.cuh"
#include "kernels/gemm/sm90/grouped/swiglu_quant_epilogue.cuh"
#include "kernels/gemm/sm90/pipeline.cuh"
#include "kernels/gemm/sm90/store_warp.cuh"

namespace narrows::gemm::sm90 {

template <KernelConfig kConfig, class Accum>
class Epilogue {
 public:
  using Accumulators = Accum[kConfig.block_n / 2];

  __device__ explicit Epilogue(const Cta<kConfig>& cta) : cta_(cta) {}

  /// `parity` is that of the number of this CTA's tiles so far.
  __device__ __forceinline__ void store(PipelineConsumer<kConfig>& pipeline, const Tile& tile, const Accumulators& acc,
                                        uint32_t& parity) const {
    cta_.epilogue_scales_full().wait(parity);
    parity ^= 1;
    if constexpr (!kConfig.swap_ab) {
      cta_.quantizes_output() ? store_swiglu_codes(cta_, tile, acc) : store_by_tma(pipeline, tile, acc, parity);
    } else if (cta_.layout().staging_chunks == 0) {
      store_generic(tile, acc);
    } else if constexpr (kConfig.grouped) {
      cta_.is_gated() ? store_grouped<kConfig.can_fuse_swiglu()>(tile, acc) : store_grouped<false>(tile, acc);
    } else {
      store_by_tma(pipeline, tile, acc, parity);
    }
    __syncwarp();
    if (cta_.lane == 0) cta_.epilogue_scales_empty().arrive();
  }

  /// Waits for the TMA stores that still read the staging buffer.
  __device__ void drain() const {
    if (leads_warpgroup()) cuda::tma_store_wait();
  }

 private:
  static constexpr int kFragments = kConfig.block_n / kFragmentTokens;

  /// A token has only the scale.
  using Scales = ChannelScales;

  __device__ Scales channel_scales(int channel) const {
    const EpilogueScales<kConfig>& all = cta_.epilogue_scales();
    return {all.channel_scale[channel], kConfig.grouped ? -0.0F : all.bias[channel], all.zero_point_term[channel]};
  }

  /// Of a row of the accumulator.
  __device__ Scales row_scales(int row) const {
    return kConfig.swap_ab ? channel_scales(row) : Scales{cta_.epilogue_scales().token_scale[row], 0, 0};
  }

  template <class Integer>
  static __device__ __forceinline__ float result(Accum value, const Scales& channel, float token_scale) {
    return scale_result<kConfig.traits.block_scaled, kConfig.has_zero_point(), Integer>(value, channel, token_scale);
  }
  using Wide = std::conditional_t<kConfig.has_zero_point(), int64_t, int32_t>;

  __device__ int warpgroup() const { return cta_.warp / 4; }
  __device__ bool leads_warpgroup() const { return cta_.warp % 4 == 0 && cta_.lane == 0; }
  __device__ void sync_warpgroup() const {
    warpgroup() == 0 ? cuda::named_barrier_sync<NamedBarrier::kEpilogue0>(cuda::kWarpgroupSize)
                     : cuda::named_barrier_sync<NamedBarrier::kEpilogue1>(cuda::kWarpgroupSize);
  }

  __device__ uint32_t staging_buffer() const {
    return cuda::shared_address(cta_.memory) + cta_.layout().staging +
           warpgroup() * cta_.layout().staging_chunks * kChunkBytes;
  }

  /// One TMA store for each kGroupedStoreTokens. If kGated, a thread's two accumulator rows are a gate and its up
  /// projection, so a warpgroup has only 32 results for each token, and a chunk holds twice the tokens.
  template <bool kGated>
  __device__ __forceinline__ void store_grouped(const Tile& tile, const Accumulators& acc) const {
    constexpr int kChunkTokens = kGated ? 2 * kChunkN : kChunkN;
    constexpr int kChunks = kGroupedStoreTokens / kChunkN;
    const Scales rows[2] = {channel_scales(cta_.acc_row()), channel_scales(cta_.acc_row() + 8)};
    const int offset = kGated ? cta_.lane * 64 + ((cta_.warp ^ cta_.lane / 2) & 3) * 16 : staging_offset(0);
#pragma unroll
    for (int first = 0; first < kConfig.block_n; first += kChunks * kChunkTokens) {
      // The arithmetic overlaps the previous TMA store.
      uint32_t matrices[kChunks][4] = {};
#pragma unroll
      for (int token = 0; token < kChunks * kChunkTokens && first + token < kConfig.block_n; token += 8) {
        pack_eight_tokens<kGated>(acc, first + token, rows,
                                  &matrices[token / kChunkTokens][token % kChunkTokens * 4 / kChunkTokens]);
      }
      drain();
      sync_warpgroup();
#pragma unroll
      for (int chunk = 0; chunk < kChunks && first + chunk * kChunkTokens < kConfig.block_n; ++chunk) {
        cuda::stmatrix_x4<true>(staging_buffer() + chunk * kChunkBytes + offset, matrices[chunk]);
      }
      issue_grouped_store(tile, first, (tile.channel + warpgroup() * kWarpgroupM) >> (kGated ? 1 : 0));
    }
  }

  /// A thread's results among the eight tokens from `first` on: one word if kGated, and otherwise one for each row.
  template <bool kGated>
  __device__ __forceinline__ void pack_eight_tokens(const Accumulators& acc, int first, const Scales (&rows)[2],
                                                    uint32_t* words) const {
    const float2 scales = reinterpret_cast<const float2*>(cta_.epilogue_scales().token_scale + first)[cta_.lane & 3];
    float values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[i] = result<int32_t>(acc[first / 2 + i], rows[i / 2], i % 2 == 0 ? scales.x : scales.y);
    }
    if constexpr (kGated) {
      const float limit = cta_.arguments.grouped.work.swiglu_limit;
      values[0] = cuda::swiglu(values[0], values[2], limit);
      values[1] = cuda::swiglu(values[1], values[3], limit);
    } else {
      words[1] = cuda::pack_pair(cta_.params().out_dtype, values[2], values[3]);
    }
    words[0] = cuda::pack_pair(cta_.params().out_dtype, values[0], values[1]);
  }

  /// Stores the staged results of the tile's tokens from `first` on. make_output_map explains the coordinates.
  __device__ __forceinline__ void issue_grouped_store(const Tile& tile, int first, int column) const {
    cuda::fence_proxy_async();
    sync_warpgroup();
    if (leads_warpgroup()) {
      const cuda::Box box = {&cta_.arguments.out, cta_.stage_tokens() - tile.tokens + first, column};
      // A large batch's final output would only evict the operands from L2.
      const bool keep = cta_.is_gated() || cta_.stage_tokens() == kFirstDynamicN;
      cuda::tma_store(box, cta_.token_end(tile), staging_buffer(),
                      keep ? cuda::CacheHint::kEvictNormal : cuda::CacheHint::kEvictFirst);
      cuda::tma_store_commit();
    }
    __syncwarp();
  }

  /// The TMA stores overlap the next tile's main loop.
  __device__ __forceinline__ void store_by_tma(PipelineConsumer<kConfig>& pipeline, const Tile& tile,
                                               const Accumulators& acc, uint32_t parity) const {
    const bool is_bfloat16 = cta_.params().out_dtype == DType::kBFloat16;
    if constexpr (kConfig.has_store_warp()) {
      if (!kConfig.can_split_k() || cta_.scheduler().split_k == 1) {
        cta_.staging_empty().wait(parity);
        const OutputSubtiles subtiles(cta_, pipeline.wait());
        return is_bfloat16 ? stage_for_store_warp<DType::kBFloat16>(acc, subtiles)
                           : stage_for_store_warp<DType::kFloat16>(acc, subtiles);
      }
    }
    if constexpr (!kConfig.has_store_warp() || kConfig.can_split_k()) {
      is_bfloat16 ? stage_and_store<DType::kBFloat16>(tile, acc) : stage_and_store<DType::kFloat16>(tile, acc);
    }
  }

  /// The operands of one stmatrix. Matrix i has the accumulator rows from 8 (i % 2) and the columns from 8 (i / 2).
  using Chunk = uint32_t[4];

  /// Converts the accumulator columns from `first` on.
  template <DType kType, int kChunks>
  __device__ __forceinline__ void pack(const Accumulators& acc, int first, Chunk (&chunks)[kChunks]) const {
    const Scales rows[2] = {row_scales(cta_.acc_row()), row_scales(cta_.acc_row() + 8)};
#pragma unroll
    for (int fragment = 0; fragment < 2 * kChunks; ++fragment) {
      Scales columns[2];
      read_column_scales(first + 8 * fragment, columns);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const auto value = [&](int column) {
          const Accum own = acc[first / 2 + 4 * fragment + 2 * row + column];
          return kConfig.swap_ab ? result<int32_t>(own, rows[row], columns[column].scale)
                                 : result<int32_t>(own, columns[column], rows[row].scale);
        };
        chunks[fragment / 2][fragment % 2 * 2 + row] = cuda::pack_pair(kType, value(0), value(1));
      }
    }
  }

  /// Of this thread's two accumulator columns among the eight from `first` on.
  __device__ __forceinline__ void read_column_scales(int first, Scales (&columns)[2]) const {
    const EpilogueScales<kConfig>& all = cta_.epilogue_scales();
    const auto pair = [&](const auto* values) {
      return reinterpret_cast<const float2*>(values + first)[cta_.lane & 3];
    };
    const float2 scales = pair(kConfig.swap_ab ? all.token_scale : all.channel_scale);
    const float2 biases = !kConfig.swap_ab && !kConfig.grouped ? pair(all.bias) : float2{-0.0F, -0.0F};
    const float2 terms = kConfig.swap_ab ? float2{} : pair(all.zero_point_term);
    columns[0] = {scales.x, biases.x, bits_as<int32_t>(terms.x)};
    columns[1] = {scales.y, biases.y, bits_as<int32_t>(terms.y)};
  }

  template <DType kType>
  __device__ __forceinline__ void stage_for_store_warp(const Accumulators& acc,
                                                       const OutputSubtiles<kConfig>& subtiles) const {
    constexpr int kCount = OutputSubtiles<kConfig>::kCount;
    const int offsets[2] = {2 * warpgroup() * kChunkBytes + staging_offset(0),
                            (2 * warpgroup() + 1) * kChunkBytes + staging_offset(1)};
    // The compiler cannot move a shared load above a shared store, so each subtile's scales are read before the
    // previous subtile is written.
    Chunk chunks[kCount][2];
    pack<kType>(acc, 0, chunks[0]);
#pragma unroll
    for (int subtile = 0; subtile < kCount; ++subtile) {
      if (subtile + 1 < kCount) pack<kType>(acc, subtiles.first_column(subtile + 1), chunks[subtile + 1]);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        cuda::stmatrix_x4<kConfig.swap_ab>(subtiles.address(subtile) + offsets[i], chunks[subtile][i]);
      }
      subtiles.arrive(subtile);
    }
  }

  /// Without a store warp, each warpgroup has a staging buffer for its whole output, and issues the stores itself.
  template <DType kType>
  __device__ __forceinline__ void stage_and_store(const Tile& tile, const Accumulators& acc) const {
    constexpr int kBoxChunks = chunks_per_store(kConfig);
    constexpr int kBoxColumns = kBoxChunks * kChunkN;
    constexpr int kBoxes = ceil_div(kConfig.block_n, kBoxColumns);
    // If the boxes do not divide block_n, the last one overlaps the one before it.
    const auto first_column = [](int box) { return smaller(box * kBoxColumns, kConfig.block_n - kBoxColumns); };
    const uint32_t buffer = staging_buffer();
    Chunk chunks[kBoxes][kBoxChunks];
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) pack<kType>(acc, first_column(box), chunks[box]);
    drain();
    sync_warpgroup();
#pragma unroll
    for (int chunk = 0; chunk < kBoxes * kBoxChunks; ++chunk) {
      cuda::stmatrix_x4<kConfig.swap_ab>(buffer + chunk * kChunkBytes + staging_offset(chunk),
                                         chunks[chunk / kBoxChunks][chunk % kBoxChunks]);
    }
    cuda::fence_proxy_async();
    sync_warpgroup();
    if (leads_warpgroup()) {
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        cuda::tma_store(output_box(cta_, tile, warpgroup(), first_column(box)),
                        buffer + box * kBoxChunks * kChunkBytes);
      }
      cuda::tma_store_commit();
    }
    __syncwarp();
  }

  /// This lane's stmatrix address within a chunk, in the swizzle of the output's TMA boxes.
  __device__ __forceinline__ int staging_offset(int chunk) const {
    const int matrix = cta_.lane / 8;
    const int row = cta_.lane % 8;
    if constexpr (kConfig.swap_ab) {
      return (matrix / 2 * 8 + row) * cuda::kSwizzleBytes + ((cta_.warp % 4 * 2 + matrix % 2) ^ row) * 16;
    } else {
      // Two chunks lie side by side in a box of 64 tokens by 64 bytes.
      const int token = cta_.warp % 4 * 16 + matrix % 2 * 8 + row;
      return token * 64 + ((chunk % 2 * 2 + matrix / 2) ^ row / 2) * 16 - chunk % 2 * kChunkBytes;
    }
  }

  /// The byte offset of a lane's four accumulators in the warp's fragment buffer.
  static __device__ int fragment_offset(int lane) { return lane * 16 + lane / 16 * 64; }

  __device__ int live_fragments(const Tile& tile) const {
    return smaller(kFragments, (cta_.token_end(tile) - tile.token + kFragmentTokens - 1) / kFragmentTokens);
  }

  __device__ __forceinline__ void store_generic(const Tile& tile, const Accumulators& acc) const {
    int warp = cta_.warp;
    int lane = cta_.lane;
    // Otherwise this path's addresses stay in registers through the main loop, and these kernels have none to spare.
    constexpr bool kConvertsForExperts = kConfig.grouped && kConfig.traits.converts_weights;
    if constexpr (kConvertsForExperts) cuda::make_opaque(warp);
    if constexpr (kConvertsForExperts || kConfig.fits_two_ctas()) cuda::make_opaque(lane);
    uint8_t* buffer = cta_.memory + cta_.layout().staging + warp * kFragmentBytes;
#pragma unroll 1
    for (int fragment = 0; fragment < live_fragments(tile); ++fragment) {
      // Registers cannot be indexed at run time.
#pragma unroll
      for (int each = 0; each < kFragments; ++each) {
        cuda::store_shared_if(each == fragment, cuda::shared_address(buffer) + fragment_offset(lane),
                              as_uint4(acc + 4 * each));
      }
      __syncwarp();
      store_fragment(tile, fragment, lane, buffer);
      __syncwarp();
    }
  }

  /// Each lane takes four consecutive channels of one token.
  __device__ __forceinline__ void store_fragment(const Tile& tile, int fragment, int lane,
                                                 const uint8_t* buffer) const {
    const int token = lane / 4;
    const int row = lane % 4 * 4;
    const Accum* first =
        reinterpret_cast<const Accum*>(buffer + fragment_offset(row % 8 * 4 + token / 2)) + row / 8 * 2 + token % 2;
    const float token_scale = cta_.epilogue_scales().token_scale[fragment * kFragmentTokens + token];
    float values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[i] = result<Wide>(first[i * 16], channel_scales(cta_.warp * 16 + row + i), token_scale);
    }
    if (kConfig.grouped && fragment * kFragmentTokens + token >= tile.tokens) return;
    store_four(tile.token + fragment * kFragmentTokens + token, tile.channel + cta_.warp * 16 + row, values);
  }

  __device__ __forceinline__ void store_four(int token, int channel, const float (&values)[4]) const {
    const GemmParams& params = cta_.params();
    if (token >= params.m) return;
    const int64_t index = token * params.n + channel;
    if (channel + 4 > params.n || params.n % 4 != 0 || !is_aligned(params.out, sizeof(float4))) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (channel + i < params.n) store_float(params.out, params.out_dtype, index + i, values[i]);
      }
    } else if (params.out_dtype == DType::kFloat32) {
      static_cast<float4*>(params.out)[index / 4] = {values[0], values[1], values[2], values[3]};
    } else {
      static_cast<uint2*>(params.out)[index / 4] = {cuda::pack_pair(params.out_dtype, values[0], values[1]),
                                                    cuda::pack_pair(params.out_dtype, values[2], values[3])};
    }
  }

  const Cta<kConfig>& cta_;
};

}  // namespace narrows::gemm::sm90
