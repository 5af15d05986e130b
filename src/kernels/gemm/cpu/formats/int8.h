// int8 × int8. The dot-product instructions want one unsigned operand, so panels hold each weight plus 128, and every
// accumulator starts at -kQuadExcess · Σ_k a[k]. It may wrap on the way, but ends exact.
//
// Without VNNI, vpmaddubsw saturates unless 255 · (a[k] + a[k + 1]) fits int16. So where a pair of activations adds up
// to more than ±128, its second code moves to a list of overflow pairs, which are multiplied afterwards. Codes that
// were scaled by their row's amax seldom need that: about one quad in 80, for normally distributed values.
#pragma once

#include <cstdint>

#include "kernels/gemm/cpu/microkernel.h"

namespace narrows::cpu::NARROWS_ISA {

class Int8Microkernel {
 public:
  static constexpr int kTileTokens = kIntegerTileTokens;

  Int8Microkernel(const Activations& a, const PackedMatrix& b)
      : a_(a),
        row_sums_(b.row_sums),
        chunks_(a.chunks()),
        max_overflows_(kNarrowPartials ? chunks_ * kChunkQuads : 0) {}

  [[nodiscard]] int64_t tile_bytes() const {
    return kTileTokens * (chunks_ * kChunk + int64_t{sizeof(Token)} + max_overflows_ * int64_t{sizeof(Overflow)});
  }

  void prepare(const Tile& tile) const {
    for (int64_t token = 0; token < tile.tokens; ++token) {
      int32_t sum = 0;
      Overflow* end = overflows(tile, token);
      for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
        int8_t codes[kChunk];
        a_.copy_chunk(tile.first_token + token, chunk, codes);
        for (const int8_t code : codes) sum += code;
        if (kNarrowPartials && has_large_pair(codes)) end = move_large_pairs(codes, chunk, end);
        memcpy(tile.data + (chunk * tile.tokens + token) * kChunk, codes, kChunk);
      }
      tokens(tile)[token] = {static_cast<uint32_t>(-sum) * kQuadExcess,
                             static_cast<int32_t>(end - overflows(tile, token))};
    }
  }

  template <int kTokens>
  NARROWS_KERNEL void multiply(const Tile& tile, const NBlock& n_block, Prefetcher fetch,
                               NBlockAccumulators* out) const {
    U32 acc[kTokens][kNBlockVectors];
    NARROWS_UNROLL for (int token = 0; token < kTokens; ++token) {
      NARROWS_UNROLL for (U32& sum : acc[token]) sum = broadcast(tokens(tile)[token].start);
    }
    // One token is bound by memory, where one sequential read beats two. So it finishes a panel before the next.
    constexpr int kTogether = kTokens == 1 ? kPanelRows / kLanes : kNBlockVectors;
    NARROWS_UNROLL for (int first = 0; first < kNBlockVectors; first += kTogether) {
      for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
        if (first == 0) fetch.step();
        const uint8_t* codes = tile.data + chunk * kTokens * kChunk;
        NARROWS_UNROLL for (int64_t quad = 0; quad < kChunkQuads; ++quad) {
          const Weights<kTogether> weights(n_block.codes + first, chunk * kChunkQuads + quad);
          NARROWS_UNROLL for (int token = 0; token < kTokens; ++token) {
            weights.add_to(acc[token] + first, load<uint32_t>(codes + token * kChunk + quad * 4));
          }
        }
      }
    }
    NARROWS_UNROLL for (int token = 0; token < kTokens; ++token) {
      const Overflow* list = overflows(tile, token);
      for (int32_t i = 0; kNarrowPartials && i < tokens(tile)[token].overflows; ++i) {
        Weights<kNBlockVectors>(n_block.codes, list[i].quad).add_to(acc[token], list[i].codes);
      }
      NARROWS_UNROLL for (int v = 0; v < kNBlockVectors; ++v) out[token][v] =
          finish(acc[token][v], n_block.vector_row[v]);
    }
  }

 private:
  struct Token {
    uint32_t start;
    int32_t overflows;
  };

  struct Overflow {
    uint32_t quad;
    uint32_t codes;
  };

  /// One quad of each row of an N block.
  template <int kVectors>
  struct Weights {
    U32 vectors[kVectors];

    NARROWS_INLINE Weights(const uint8_t* const* codes, int64_t quad) {
      NARROWS_UNROLL for (int v = 0; v < kVectors; ++v) vectors[v] = load<U32>(codes[v] + quad * kQuadStride);
    }

    NARROWS_INLINE void add_to(U32* acc, uint32_t codes) const {
      NARROWS_UNROLL for (int v = 0; v < kVectors; ++v) acc[v] = add_quads(acc[v], vectors[v], broadcast(codes));
    }
  };

  [[nodiscard]] Token* tokens(const Tile& tile) const {
    return reinterpret_cast<Token*>(tile.data + kTileTokens * chunks_ * kChunk);
  }

  [[nodiscard]] Overflow* overflows(const Tile& tile, int64_t token) const {
    return reinterpret_cast<Overflow*>(tokens(tile) + kTileTokens) + token * max_overflows_;
  }

  static bool is_large(const int8_t* pair) { return static_cast<uint16_t>(pair[0] + pair[1] + 128) > 256; }

  static bool has_large_pair(const int8_t* codes) {
    uint16_t found = 0;
    for (int k = 0; k < kChunk; k += 2) found |= is_large(codes + k) ? 1 : 0;
    return found != 0;
  }

  static Overflow* move_large_pairs(int8_t* codes, int64_t chunk, Overflow* end) {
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

  [[nodiscard]] NARROWS_INLINE F32 finish(U32 acc, int64_t row) const {
    if (a_.zero_point == 0) return to_floats(acc);
    // The difference may overflow int32. Those of the upper and lower 16 bits are exact floats, so it rounds once.
    const I32 minuend = bits_as<I32>(acc);
    const I32 subtrahend = load<I32>(row_sums_ + row) * a_.zero_point;
    return to_floats(bits_as<U32>((minuend >> 16) - (subtrahend >> 16))) * 0x1p16F +
           to_floats(bits_as<U32>((minuend & 0xFFFF) - (subtrahend & 0xFFFF)));
  }

  Activations a_;
  const int32_t* row_sums_;
  int64_t chunks_;
  int64_t max_overflows_;  // Of one token.
};

template <>
struct MicrokernelOf<WeightFormat::kInt8> {
  using Type = Int8Microkernel;
};

}  // namespace narrows::cpu::NARROWS_ISA
