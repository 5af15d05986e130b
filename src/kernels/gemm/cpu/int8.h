// int8 × int8. The instructions want one unsigned operand, so panels hold each weight plus 128, and every sum starts at
// -128 · Σ_k a[k]. Sums may wrap on the way, but end exact.
//
// With narrow partial sums, 255 · (a[k] + a[k + 1]) must fit int16. Where a pair of activations adds up to more than
// ±128, its second code moves from the tile to a list of spills, which are multiplied afterwards. Codes that were
// scaled by their row's largest value seldom do that: about one quad in 80 for normally distributed values.
#pragma once

#include <cstdint>

#include "kernels/gemm/cpu/tiles.h"

namespace narrows::cpu::NARROWS_ISA {

class Int8Kernel {
 public:
  static constexpr int kTileTokens = kIntegerTileTokens;

  Int8Kernel(const Activations& a, const PackedMatrix& b)
      : a_(a), row_sums_(b.row_sums), chunks_(a.chunks()), most_spills_(kNarrowPartials ? chunks_ * kChunkQuads : 0) {}

  [[nodiscard]] int64_t tile_bytes() const {
    return kTileTokens * (chunks_ * kChunk + int64_t{sizeof(Token)} + most_spills_ * int64_t{sizeof(Spill)});
  }

  void prepare(const Tile& tile) const {
    for (int64_t token = 0; token < tile.tokens; ++token) {
      int32_t sum = 0;
      Spill* end = spills(tile, token);
      for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
        int8_t codes[kChunk];
        a_.copy_chunk(tile.first_token + token, chunk, codes);
        for (const int8_t code : codes) sum += code;
        if (kNarrowPartials && has_large_pair(codes)) end = spill_large_pairs(codes, chunk, end);
        memcpy(tile.data + (chunk * tile.tokens + token) * kChunk, codes, kChunk);
      }
      tokens(tile)[token] = {static_cast<uint32_t>(sum) * -128U, static_cast<int32_t>(end - spills(tile, token))};
    }
  }

  template <int kTokens>
  NARROWS_KERNEL void multiply(const Tile& tile, const Strip& strip, Prefetcher fetch, StripSums* out) const {
    U32 sums[kTokens][kStripVectors];
    NARROWS_UNROLL for (int token = 0; token < kTokens; ++token) {
      NARROWS_UNROLL for (U32& sum : sums[token]) sum = broadcast(tokens(tile)[token].start);
    }
    // One token waits for memory, which serves one stream faster than two. So it finishes a panel before the next.
    constexpr int kTogether = kTokens == 1 ? kPanelRows / kLanes : kStripVectors;
    NARROWS_UNROLL for (int first = 0; first < kStripVectors; first += kTogether) {
      for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
        if (first == 0) fetch.step();
        const uint8_t* codes = tile.data + chunk * kTokens * kChunk;
        NARROWS_UNROLL for (int64_t quad = 0; quad < kChunkQuads; ++quad) {
          const Weights<kTogether> weights(strip.codes + first, chunk * kChunkQuads + quad);
          NARROWS_UNROLL for (int token = 0; token < kTokens; ++token) {
            weights.add_to(sums[token] + first, load<uint32_t>(codes + token * kChunk + quad * 4));
          }
        }
      }
    }
    NARROWS_UNROLL for (int token = 0; token < kTokens; ++token) {
      const Spill* list = spills(tile, token);
      for (int32_t i = 0; kNarrowPartials && i < tokens(tile)[token].spills; ++i) {
        Weights<kStripVectors>(strip.codes, list[i].quad).add_to(sums[token], list[i].codes);
      }
      NARROWS_UNROLL for (int v = 0; v < kStripVectors; ++v) out[token][v] =
          finish(sums[token][v], strip.vector_row[v]);
    }
  }

 private:
  struct Token {
    uint32_t start;
    int32_t spills;
  };

  struct Spill {
    uint32_t quad;
    uint32_t codes;
  };

  /// One quad of each row of a strip.
  template <int kVectors>
  struct Weights {
    U32 vectors[kVectors];

    NARROWS_INLINE Weights(const uint8_t* const* codes, int64_t quad) {
      NARROWS_UNROLL for (int v = 0; v < kVectors; ++v) vectors[v] = load<U32>(codes[v] + quad * kQuadStride);
    }

    NARROWS_INLINE void add_to(U32* sums, uint32_t codes) const {
      NARROWS_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] = add_quads(sums[v], vectors[v], broadcast(codes));
    }
  };

  [[nodiscard]] Token* tokens(const Tile& tile) const {
    return reinterpret_cast<Token*>(tile.data + kTileTokens * chunks_ * kChunk);
  }

  [[nodiscard]] Spill* spills(const Tile& tile, int64_t token) const {
    return reinterpret_cast<Spill*>(tokens(tile) + kTileTokens) + token * most_spills_;
  }

  static bool is_large(const int8_t* pair) { return static_cast<uint16_t>(pair[0] + pair[1] + 128) > 256; }

  static bool has_large_pair(const int8_t* codes) {
    uint16_t found = 0;
    for (int k = 0; k < kChunk; k += 2) found |= is_large(codes + k) ? 1 : 0;
    return found != 0;
  }

  static Spill* spill_large_pairs(int8_t* codes, int64_t chunk, Spill* end) {
    for (int64_t quad = 0; quad < kChunkQuads; ++quad) {
      int8_t* four = codes + quad * 4;
      const auto all = load<uint32_t>(four);
      const uint32_t moved = all & ((is_large(four) ? 0xFF00U : 0) | (is_large(four + 2) ? 0xFF000000U : 0));
      store(four, all ^ moved);
      *end = {static_cast<uint32_t>(chunk * kChunkQuads + quad), moved};
      end += moved != 0 ? 1 : 0;
    }
    return end;
  }

  [[nodiscard]] NARROWS_INLINE F32 finish(U32 sums, int64_t row) const {
    if (a_.zero_point == 0) return to_floats(sums);
    // The difference may pass int32. Those of the terms' upper and lower halves are exact floats, so it rounds once.
    const I32 left = bits_as<I32>(sums);
    const I32 right = load<I32>(row_sums_ + row) * a_.zero_point;
    return to_floats(bits_as<U32>((left >> 16) - (right >> 16))) * 0x1p16F +
           to_floats(bits_as<U32>((left & 0xFFFF) - (right & 0xFFFF)));
  }

  Activations a_;
  const int32_t* row_sums_;
  int64_t chunks_;
  int64_t most_spills_;  // Of one token.
};

}  // namespace narrows::cpu::NARROWS_ISA
