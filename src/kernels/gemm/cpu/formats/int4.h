// int8 × int4. Panels hold each weight plus 8, which is the unsigned operand that the instructions want.
//
// A partial accumulator runs over a span of columns, starts at -8 · Σ_k a[k] of that span, and is promoted with the
// group's scale. A span is a whole scale group with VNNI. Without it, a span is one chunk, so that it fits int16.
#pragma once

#include <cstdint>

#include "kernels/gemm/cpu/microkernel.h"

namespace narrows::cpu::NARROWS_ISA {

/// A lane of the partial accumulator that a chunk's codes would have with weights of -excess.
NARROWS_INLINE uint32_t offset_partials(const int8_t* codes, int excess) {
  // Four sums of 16 bits, one for each pair among eight codes plus 128.
  constexpr uint64_t kEvenBytes = 0x00FF00FF00FF00FF;
  uint64_t sums = 0;
  for (int k = 0; k < int{kChunk}; k += 8) {
    const uint64_t bytes = load<uint64_t>(codes + k) ^ 0x8080808080808080;
    sums += (bytes & kEvenBytes) + ((bytes >> 8) & kEvenBytes);
  }
  sums += sums >> 32;
  const int32_t first_pairs = static_cast<uint16_t>(sums) - int{kChunk} / 2 * 128;
  const int32_t second_pairs = static_cast<uint16_t>(sums >> 16) - int{kChunk} / 2 * 128;
  if (!kNarrowPartials) return -excess * (first_pairs + second_pairs);
  return static_cast<uint16_t>(-excess * first_pairs) | (static_cast<uint32_t>(-excess * second_pairs) << 16);
}

/// With float group scales the accumulators are floats. Otherwise they are int32, and exact.
template <bool kFloatScales>
class Int4Microkernel {
 public:
  static constexpr int kTileTokens = kIntegerTileTokens;

  Int4Microkernel(const Activations& a, const PackedMatrix& b)
      : a_(a), b_(b), chunks_(a.chunks()), group_chunks_(b.group_size == 0 ? chunks_ : b.group_size / kChunk) {}

  [[nodiscard]] int64_t tile_bytes() const { return kTileTokens * chunks_ * (kChunk + int64_t{sizeof(uint32_t)}); }

  void prepare(const Tile& tile) const {
    for (int64_t token = 0; token < tile.tokens; ++token) {
      for (int64_t first = 0; first < chunks_; first += span_chunks()) {
        uint32_t start = 0;
        for (int64_t chunk = first; chunk < smaller(first + span_chunks(), chunks_); ++chunk) {
          int8_t codes[kChunk];
          a_.copy_chunk(tile.first_token + token, chunk, codes);
          start += offset_partials(codes, nibble_bias(CodeType::kInt4));
          memcpy(tile.data + (chunk * tile.tokens + token) * kChunk, codes, kChunk);
        }
        starts(tile)[first * tile.tokens + token] = start;
      }
    }
  }

  template <int kTokens>
  NARROWS_KERNEL void multiply(const Tile& tile, const NBlock& n_block, Prefetcher fetch,
                               NBlockAccumulators* acc) const {
    memset(acc, 0, kTokens * sizeof(NBlockAccumulators));
    U32 open_groups[kTokens][kNBlockVectors] = {};
    for (int64_t group = 0; group * group_chunks_ < chunks_; ++group) {
      const int64_t end = smaller((group + 1) * group_chunks_, chunks_);
      U32 scales[kNBlockVectors];
      NARROWS_UNROLL for (int v = 0; v < kNBlockVectors; ++v) scales[v] = group_scales(n_block.vector_row[v], group);
      for (int64_t chunk = group * group_chunks_; chunk < end;) {
        U32 partials[kTokens][kNBlockVectors];
        NARROWS_UNROLL for (int token = 0; token < kTokens; ++token) {
          NARROWS_UNROLL for (U32& partial : partials[token]) partial =
              broadcast(starts(tile)[chunk * kTokens + token]);
        }
        do {
          fetch.step();
          add_chunk<kTokens>(tile, n_block, chunk, partials);
        } while (++chunk < end && !kNarrowPartials);
        NARROWS_UNROLL for (int token = 0; token < kTokens; ++token) {
          NARROWS_UNROLL for (int v = 0; v < kNBlockVectors; ++v) {
            promote(partials[token][v], scales[v], chunk == end, open_groups[token][v], acc[token][v]);
          }
        }
        asm("" : : "r"(acc) : "memory");  // Keeps the full accumulators out of the registers.
        if (kFloatScales && kNarrowPartials) asm("" : : "r"(open_groups) : "memory");
      }
    }
    for (int token = 0; !kFloatScales && token < kTokens; ++token) {
      for (F32& full : acc[token]) full = to_floats(bits_as<U32>(full));
    }
  }

 private:
  [[nodiscard]] int64_t span_chunks() const { return kNarrowPartials ? 1 : group_chunks_; }

  /// [chunk][token], set for the first chunk of each span.
  [[nodiscard]] uint32_t* starts(const Tile& tile) const {
    return reinterpret_cast<uint32_t*>(tile.data + kTileTokens * chunks_ * kChunk);
  }

  /// The bits of floats, or integers.
  [[nodiscard]] NARROWS_INLINE U32 group_scales(int64_t row, int64_t group) const {
    const int64_t index = (row & -kPanelRows) * b_.groups + group * kPanelRows + (row & (kPanelRows - 1));
    if (kFloatScales) return load<U32>(static_cast<const float*>(b_.group_scale) + index);
    return b_.group_scale == nullptr ? broadcast(1U) : load_bytes(static_cast<const int8_t*>(b_.group_scale) + index);
  }

  template <int kTokens>
  static NARROWS_INLINE void add_chunk(const Tile& tile, const NBlock& n_block, int64_t chunk,
                                       U32 (*partials)[kNBlockVectors]) {
    constexpr int kVectorsPerChunk = kChunkQuads / 2;
    const uint8_t* codes = tile.data + chunk * kTokens * kChunk;
    NARROWS_UNROLL for (int step = 0; step < kChunkQuads; ++step) {
      const int vector = step / 2;
      const int half = step % 2;
      U32 weights[kNBlockVectors];
      NARROWS_UNROLL for (int v = 0; v < kNBlockVectors; ++v) {
        weights[v] = (load<U32>(n_block.codes[v] + (chunk * kVectorsPerChunk + vector) * kQuadStride) >> (4 * half)) &
                     0x0F0F0F0FU;
      }
      NARROWS_UNROLL for (int token = 0; token < kTokens; ++token) {
        const U32 quad =
            broadcast(load<uint32_t>(codes + token * kChunk + int64_t{half * kVectorsPerChunk + vector} * 4));
        NARROWS_UNROLL for (int v = 0; v < kNBlockVectors; ++v) {
          partials[token][v] = add_products(partials[token][v], weights[v], quad);
        }
      }
    }
  }

  /// A float accumulator is rounded once for each group, however many spans that has. `open_group` sums those before
  /// its last.
  static NARROWS_INLINE void promote(U32 partials, U32 scales, bool ends_group, U32& open_group, F32& full) {
    if (!kFloatScales) return store(&full, bits_as<U32>(full) + widen_partials(partials, scales));
    U32 sum = widen_partials(partials, broadcast(1U));
    if (kNarrowPartials) {
      sum += open_group;
      open_group = ends_group ? U32{} : sum;
    }
    if (ends_group) store(&full, multiply_add(to_floats(sum), bits_as<F32>(scales), full));
  }

  Activations a_;
  const PackedMatrix& b_;
  int64_t chunks_;
  int64_t group_chunks_;
};

template <>
struct MicrokernelOf<WeightFormat::kInt4> {
  using Type = Int4Microkernel<false>;
};

template <>
struct MicrokernelOf<WeightFormat::kInt4FloatGroups> {
  using Type = Int4Microkernel<true>;
};

}  // namespace narrows::cpu::NARROWS_ISA
