// E4M3 × E4M3, in float32. Activations are converted once, and weights in registers, by way of float16. That conversion
// scales the weights down by a power of two, so the activations are scaled up by it.
//
// A vector of converted weights holds whole quads, so each row has four accumulators, one for each position in a quad.
// They are promoted after every 128 columns, which is where block scales apply, and added together at the very end.
#pragma once

#include <cstdint>

#include "cpu/vector_formats.h"
#include "kernels/gemm/cpu/microkernel.h"

namespace narrows::cpu::NARROWS_ISA {

class Fp8Microkernel {
 public:
  static constexpr int kTileTokens = kFloatTileTokens;

  Fp8Microkernel(const Activations& a, const PackedMatrix& b) : a_(a), b_(b), chunks_(a.chunks()) {}

  [[nodiscard]] int64_t tile_bytes() const { return kTileTokens * chunks_ * kChunk * int64_t{sizeof(float)}; }

  void prepare(const Tile& tile) const {
    for (int64_t token = 0; token < tile.tokens; ++token) {
      for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
        uint8_t codes[kChunk];
        a_.copy_chunk(tile.first_token + token, chunk, codes);
        float* values = reinterpret_cast<float*>(tile.data) + (chunk * tile.tokens + token) * kChunk;
        for (int64_t k = 0; k < kChunk; k += kLanes) {
          store(values + k, decode_lanes(CodeType::kFp8, load_bytes(codes + k)) * kFloat16Shrink);
        }
      }
    }
  }

  template <int kTokens>
  NARROWS_KERNEL void multiply(const Tile& tile, const NBlock& n_block, Prefetcher fetch,
                               NBlockAccumulators* out) const {
    // Few tokens leave registers for more rows at a time, which hides the additions' latency.
    constexpr int kWidth = kTokens * 2 <= kTileTokens ? 4 : 2;
    fetch.step_bytes = ceil_div(fetch.step_bytes, kAccVectors / kWidth);  // Each chunk is visited that often.
    F32 acc[kTokens][kAccVectors] = {};
    for (int64_t block = 0; block * kBlockChunks < chunks_; ++block) {
      F32 row_scales[kAccVectors];
      spread_row_scales(n_block, block, row_scales);
      for (int first = 0; first < kAccVectors; first += kWidth) {
        F32 partial_acc[kTokens][kWidth] = {};
        const uint8_t* weights = n_block.codes[first / 4] + first % 4 * kLanes;
        for (int64_t chunk = block * kBlockChunks; chunk < smaller((block + 1) * kBlockChunks, chunks_); ++chunk) {
          fetch.step();
          add_chunk(reinterpret_cast<const float*>(tile.data) + chunk * kTokens * kChunk,
                    weights + chunk * kChunkQuads * kQuadStride, partial_acc);
        }
        NARROWS_UNROLL for (int token = 0; token < kTokens; ++token) {
          const float scale = token_scale(tile.first_token + token, block);
          NARROWS_UNROLL for (int v = 0; v < kWidth; ++v) {
            F32& full = acc[token][first + v];
            full = multiply_add(partial_acc[token][v] * scale, row_scales[first + v], full);
          }
        }
      }
    }
    for (int token = 0; token < kTokens; ++token) reduce_quads(acc[token], out[token]);
  }

 private:
  static constexpr int kAccVectors = 4 * kNBlockVectors;
  static constexpr int64_t kBlockChunks = kScaleBlock / kChunk;
  template <int kTokens, int kWidth>
  static NARROWS_INLINE void add_chunk(const float* values, const uint8_t* codes, F32 (&partial_acc)[kTokens][kWidth]) {
    _Pragma("GCC unroll 2") for (int64_t quad = 0; quad < kChunkQuads; ++quad) {
      F32 weights[kWidth];
      NARROWS_UNROLL for (int v = 0; v < kWidth; v += 2) {
        const U16 as_float16 = e4m3_as_float16(load_bytes_as_words(codes + quad * kQuadStride + v * kLanes));
        weights[v] = widen_float16<0>(as_float16);
        weights[v + 1] = widen_float16<1>(as_float16);
      }
      NARROWS_UNROLL for (int token = 0; token < kTokens; ++token) {
        const F32 four = repeat_four(values + token * kChunk + quad * 4);
        NARROWS_UNROLL for (int v = 0; v < kWidth; ++v) partial_acc[token][v] =
            multiply_add(weights[v], four, partial_acc[token][v]);
      }
    }
  }

  [[nodiscard]] float token_scale(int64_t token, int64_t block) const {
    return b_.block_scaled ? a_.block_scale[token * a_.scale_token_stride + block * a_.scale_block_stride] : 1;
  }

  /// Each row's scale for the block, in the lanes of its four accumulators.
  void spread_row_scales(const NBlock& n_block, int64_t block, F32* scales) const {
    if (!b_.block_scaled || (int64_t{1} << b_.scale_row_shift) >= kNBlockRows) {
      const F32 shared = broadcast(b_.block_scaled ? b_.scale_at(n_block.first_row, block) : 1.0F);
      for (int v = 0; v < kAccVectors; ++v) scales[v] = shared;
      return;
    }
    auto* lanes = reinterpret_cast<float*>(scales);
    for (int64_t row = 0; row < kNBlockRows; ++row) {
      const float scale = row < n_block.rows ? b_.scale_at(n_block.first_row + row, block) : 0;
      for (int position = 0; position < 4; ++position) lanes[row * 4 + position] = scale;
    }
  }

  static void reduce_quads(const F32* __restrict acc, F32* __restrict out) {
    for (int64_t row = 0; row < kNBlockRows; ++row) {
      const float* four = reinterpret_cast<const float*>(acc) + row * 4;
      reinterpret_cast<float*>(out)[row] = (four[0] + four[1]) + (four[2] + four[3]);
    }
  }

  Activations a_;
  const PackedMatrix& b_;
  int64_t chunks_;
};

template <>
struct MicrokernelOf<WeightFormat::kFp8> {
  using Type = Fp8Microkernel;
};

template <>
struct MicrokernelOf<WeightFormat::kFp8Block> {
  using Type = Fp8Microkernel;
};

}  // namespace narrows::cpu::NARROWS_ISA
