// E4M3 × E4M3 on AVX-512's bfloat16 dot product, which holds the codes exactly and adds in float32.
//
// A lane's even bytes make one pair of bfloat16 and its odd bytes another, in both operands. Partial accumulators are
// promoted after every 128 columns, which is where block scales apply. One token multiplies the weights as they are
// widened. More share a widened block in L1, and add in the same order.
#pragma once

#include <cstdint>

#include "cpu/dispatch.h"
#include "cpu/isa/avx512_bf16.h"
#include "kernels/gemm/cpu/microkernel.h"

namespace narrows::cpu::NARROWS_ISA {

/// The two bytes of the bfloat16 of each E4M3 code without its sign.
struct E4M3AsBFloat16 {
  alignas(kVectorBytes) uint8_t low[128];
  alignas(kVectorBytes) uint8_t high[128];
};

inline constexpr E4M3AsBFloat16 kE4M3AsBFloat16 = [] {
  E4M3AsBFloat16 tables = {};
  for (int code = 1; code < 128; ++code) {
    const float value = code < 8 ? static_cast<float>(code) * 0x1p-9F : 0;
    const uint32_t normal = code == kE4M3Nan ? kNanBits >> 16 : (code << 4) + (120 << 7);
    const uint32_t bits = code < 8 ? __builtin_bit_cast(uint32_t, value) >> 16 : normal;
    tables.low[code] = bits & 255;
    tables.high[code] = bits >> 8;
  }
  return tables;
}();

class Fp8Bf16Microkernel {
 public:
  static constexpr int kTileTokens = 32;

  static bool serves(WeightFormat format) {
    return (format == WeightFormat::kFp8 || format == WeightFormat::kFp8Block) && current_isa() == Isa::kAvx512Bf16;
  }

  Fp8Bf16Microkernel(const Activations& a, const PackedMatrix& b) : a_(a), b_(b), blocks_(ceil_div(a.k, kScaleBlock)) {}

  [[nodiscard]] int64_t tile_bytes() const {
    return smaller<int64_t>(kTileTokens, a_.tokens) * blocks_ * int64_t{sizeof(TokenBlock)};
  }

  void prepare(const Tile& tile) const {
    for (int64_t token = 0; token < tile.tokens; ++token) {
      for (int64_t block = 0; block < blocks_; ++block) {
        uint8_t codes[kScaleBlock] = {};
        for (int64_t chunk = 0; chunk * kChunkQuads < count_quads(block); ++chunk) {
          a_.copy_chunk(tile.first_token + token, block * kBlockQuads / kChunkQuads + chunk, codes + chunk * kChunk);
        }
        TokenBlock& to = token_blocks(tile, block)[token];
        for (int64_t quad = 0; quad < kBlockQuads; quad += kLanes) {
          const Pairs pairs = widen(load<U32>(codes + quad * 4));
          store(to.even + quad, pairs.even);
          store(to.odd + quad, pairs.odd);
        }
        const int64_t scale = (tile.first_token + token) * a_.scale_token_stride + block * a_.scale_block_stride;
        to.scale = b_.block_scaled ? a_.block_scale[scale] : 1;
      }
    }
  }

  NARROWS_KERNEL void multiply(const Tile& tile, const NBlock& n_block, Prefetcher fetch,
                               NBlockAccumulators* acc) const {
    memset(acc, 0, tile.tokens * sizeof(NBlockAccumulators));
    for (int64_t block = 0; block < blocks_; ++block) {
      const auto widened = [&](int64_t quad, int v) __attribute__((always_inline)) {
        if (v == 0 && quad % kChunkQuads == 0) fetch.step();
        return widen(load<U32>(n_block.codes[v] + (block * kBlockQuads + quad) * kQuadStride));
      };
      WeightBlock weights;
      weights.quads = count_quads(block);
      read_row_scales(n_block, block, weights.scales);
      if (tile.tokens == 1) {
        add_block<1>(weights, widened, token_blocks(tile, block), acc);
        continue;
      }
      for (int64_t quad = 0; quad < weights.quads; ++quad) {
        NARROWS_UNROLL for (int v = 0; v < kNBlockVectors; ++v) weights.pairs[quad][v] = widened(quad, v);
      }
      add_widened<kFloatTileTokens>(weights, token_blocks(tile, block), tile.tokens, acc);
    }
  }

 private:
  static constexpr int64_t kBlockQuads = kScaleBlock / 4;

  struct Pairs {
    U32 even;
    U32 odd;
  };

  struct TokenBlock {
    uint32_t even[kBlockQuads];
    uint32_t odd[kBlockQuads];
    float scale;
  };

  struct WeightBlock {
    Pairs pairs[kBlockQuads][kNBlockVectors];
    NBlockAccumulators scales;
    int64_t quads;
  };

  static NARROWS_INLINE Pairs widen(U32 codes) {
    const auto low = bits_as<U16>(look_up_128_bytes(kE4M3AsBFloat16.low, codes));
    const auto high = bits_as<U16>(look_up_128_bytes(kE4M3AsBFloat16.high, codes) | (codes & 0x80808080U));
    return {bits_as<U32>((high << 8) | (low & 0xFF)), bits_as<U32>((high & 0xFF00) | (low >> 8))};
  }

  [[nodiscard]] int64_t count_quads(int64_t block) const {
    return smaller(kBlockQuads, a_.chunks() * kChunkQuads - block * kBlockQuads);
  }

  [[nodiscard]] static TokenBlock* token_blocks(const Tile& tile, int64_t block) {
    return reinterpret_cast<TokenBlock*>(tile.data) + block * tile.tokens;
  }

  NARROWS_INLINE void read_row_scales(const NBlock& n_block, int64_t block, F32* scales) const {
    for (int v = 0; v < kNBlockVectors; ++v)
      scales[v] = broadcast(b_.block_scaled ? b_.scale_at(n_block.first_row, block) : 1);
    for (int64_t row = 0; b_.has_block_scales_by_row() && row < n_block.rows; ++row) {
      scales[row / kLanes][row % kLanes] = b_.scale_at(n_block.first_row + row, block);
    }
  }

  /// Takes kTokens at a time, and what is left in smaller register tiles.
  template <int kTokens>
  NARROWS_KERNEL static void add_widened(const WeightBlock& weights, const TokenBlock* x, int64_t tokens,
                                         NBlockAccumulators* acc) {
    const auto read = [&](int64_t quad, int v) __attribute__((always_inline)) { return weights.pairs[quad][v]; };
    for (; tokens >= kTokens; tokens -= kTokens, x += kTokens, acc += kTokens)
      add_block<kTokens>(weights, read, x, acc);
    if constexpr (kTokens > 1) {
      if (tokens > 0) add_widened<kTokens / 2>(weights, x, tokens, acc);
    }
  }

  template <int kTokens, class Read>
  static NARROWS_INLINE void add_block(const WeightBlock& weights, const Read& read, const TokenBlock* x,
                                       NBlockAccumulators* acc) {
    F32 partials[kTokens][kNBlockVectors] = {};
    for (int64_t quad = 0; quad < weights.quads; ++quad) {
      Pairs pairs[kNBlockVectors];
      NARROWS_UNROLL for (int v = 0; v < kNBlockVectors; ++v) pairs[v] = read(quad, v);
      NARROWS_UNROLL for (int i = 0; i < 2 * kTokens; ++i) {
        const int token = i % kTokens;
        const U32 two = broadcast(i < kTokens ? x[token].even[quad] : x[token].odd[quad]);
        NARROWS_UNROLL for (int v = 0; v < kNBlockVectors; ++v) {
          partials[token][v] = add_bfloat16_pairs(partials[token][v], i < kTokens ? pairs[v].even : pairs[v].odd, two);
        }
      }
    }
    NARROWS_UNROLL for (int token = 0; token < kTokens; ++token) {
      NARROWS_UNROLL for (int v = 0; v < kNBlockVectors; ++v) {
        acc[token][v] = multiply_add(partials[token][v] * x[token].scale, weights.scales[v], acc[token][v]);
      }
    }
  }

  Activations a_;
  const PackedMatrix& b_;
  int64_t blocks_;
};

}  // namespace narrows::cpu::NARROWS_ISA
