// Four-bit weights × floats, on the integer dot products. Each chunk of a token is in 24-bit fixed point under its own
// power of two, as three signed bytes (digits), and each digit's products are summed exactly.
//
// That rounds a value by at most 2^-23 of its chunk's largest. Where that is more of the value than a float32 sum of
// the token's products may lose, the remainder goes on a list, and is multiplied afterwards in float32.
//
// One token multiplies the weights as they are unpacked. More share an unpacked chunk in L1, and add in the same order.
#pragma once

#include <cstdint>

#include "kernels/gemm/cpu/formats/int4.h"
#include "kernels/gemm/cpu/formats/weight_only.h"

namespace narrows::cpu::NARROWS_ISA {

inline constexpr int kDigits = 3;

struct FixedPointChunk {
  /// The least significant first.
  int8_t digits[kDigits][kChunk];
  /// Each digit's partial accumulators start from these: see NibbleReader::start.
  uint32_t offsets[kDigits];
  /// NVFP4 uses these instead, one for each 16 columns. Added to their dot product, it cancels kE2M1Excess.
  uint32_t span_offsets[2];
  float scale;
  /// Gives it the size of the floats that it replaces in place.
  int32_t unused[2];
};

struct Remainder {
  int32_t column;
  float value;
};

/// Reads the four-bit codes of an N block as unsigned bytes, and their groups.
template <CodeType kType, ScaleType kScaleType>
class NibbleReader : public GroupReader<kScaleType> {
 public:
  static constexpr int kSpans = kScaleType == ScaleType::kE4M3 ? 2 : 1;
  /// E2M1 is doubled, and has this added.
  static constexpr int kE2M1Excess = 12;

  NibbleReader(const PackedMatrix& b, const NBlock& n_block) : GroupReader<kScaleType>(b, n_block), n_block_(n_block) {}

  [[nodiscard]] NARROWS_INLINE U32 quad(int v, int64_t chunk, int quad) const {
    static constexpr uint8_t kE2M1[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    constexpr int kVectors = kChunkQuads / 2;
    const auto bytes = load<U32>(n_block_.codes[v] + (chunk * kVectors + quad % kVectors) * kQuadStride);
    const U32 nibbles = (bytes >> (quad / kVectors * 4)) & 0x0F0F0F0FU;
    return is_integer(kType) ? nibbles : look_up_bytes(kE2M1, nibbles);
  }

  /// One column's codes less their zero points, or doubled.
  [[nodiscard]] NARROWS_INLINE F32 column(int v, int64_t k) const {
    const U32 codes = quad(v, k / kChunk, static_cast<int>(k % kChunk / 4)) >> static_cast<int>(k % 4 * 8) & 0xFFU;
    return to_floats(is_integer(kType) ? codes - (zeros(v, k / kChunk) & 0xFFFFU) : codes - uint32_t{kE2M1Excess});
  }

  /// For each of a lane's partial accumulators.
  [[nodiscard]] NARROWS_INLINE U32 zeros(int v, int64_t chunk) const {
    if (!is_integer(kType)) return U32{};
    const U32 points = this->zero_points(v, chunk * kChunk, nibble_bias(kType));
    return kNarrowPartials ? points | points << 16 : points;
  }

  /// Takes away what the weights are too large by. An offset is for an excess of 1 with integers, and else the whole.
  static NARROWS_INLINE U32 start(uint32_t offset, U32 zeros) {
    if (!is_integer(kType)) return broadcast(offset);
    return kNarrowPartials ? bits_as<U32>(bits_as<U16>(broadcast(offset)) * bits_as<U16>(zeros)) : offset * zeros;
  }

 private:
  NBlock n_block_;
};

/// One class serves all its formats, so that the driver is compiled once.
class FixedPointMicrokernel {
 public:
  static constexpr int kTileTokens = 32;

  FixedPointMicrokernel(const Activations& a, const PackedMatrix& b) : a_(a), b_(b), chunks_(a.chunks()) {}

  /// The chunks as [chunk][token], the Tokens, and room for each one's remainders.
  [[nodiscard]] int64_t tile_bytes() const {
    return smaller<int64_t>(kTileTokens, a_.tokens) *
           static_cast<int64_t>(chunks_ * (sizeof(FixedPointChunk) + kChunk * sizeof(Remainder)) + sizeof(Token));
  }

  void prepare(const Tile& tile) const {
    for (int64_t token = 0; token < tile.tokens; ++token) prepare_token(tile, token);
  }

  void multiply(const Tile& tile, const NBlock& n_block, const Prefetcher& fetch, NBlockAccumulators* acc) const {
    memset(acc, 0, tile.tokens * sizeof(NBlockAccumulators));
    with_format(b_.format, [&](auto tag) {
      constexpr FormatDescriptor kFormat = describe(decltype(tag)::value);
      if constexpr (serves(kFormat)) {
        using Reader = NibbleReader<*kFormat.weight_type, kFormat.group_scale_type>;
        const Reader reader(b_, n_block);
        if (tile.tokens == 1) {
          add_one_token(reader, chunk_of(tile, 0), chunks_, fetch, acc);
        } else {
          add_tokens(reader, tile, fetch, acc);
        }
        for (int64_t token = 0; token < tile.tokens; ++token) {
          const Token& own = tokens(tile)[token];
          if (own.remainders > 0) add_remainders(reader, remainders(tile, token), own.remainders, acc[token]);
          const float unit =
              power_of_two(-kFractionBits - (is_integer(*kFormat.weight_type) ? 0 : 1)) * Reader::kShrink;
          for (F32& full : acc[token]) full = full * unit * own.scale;
        }
      }
    });
  }

  static constexpr bool serves(const FormatDescriptor& format) {
    return format.weight_type && codes_per_byte(*format.weight_type) == 2 && format.activation_type != CodeType::kInt8;
  }

 private:
  static constexpr int kFractionBits = 22;
  /// With more, GCC runs out of registers.
  static constexpr int kRegisterTokens = kVectorBytes == 64 ? 2 : 1;

  struct Token {
    float scale;
    int32_t remainders;
  };

  /// Has the members of its Reader, for one chunk.
  template <class Reader>
  struct Unpacked {
    U32 quads[kChunkQuads][kNBlockVectors];
    U32 points[kNBlockVectors];
    NBlockAccumulators scales[Reader::kSpans];

    [[nodiscard]] NARROWS_INLINE U32 quad(int v, int64_t /*chunk*/, int quad) const { return quads[quad][v]; }
    [[nodiscard]] NARROWS_INLINE U32 zeros(int v, int64_t /*chunk*/) const { return points[v]; }
    [[nodiscard]] NARROWS_INLINE F32 scale(int v, int64_t k) const { return scales[k * Reader::kSpans / kChunk][v]; }
  };

  [[nodiscard]] static FixedPointChunk* chunk_of(const Tile& tile, int64_t chunk) {
    return reinterpret_cast<FixedPointChunk*>(tile.data) + chunk * tile.tokens;
  }

  [[nodiscard]] Token* tokens(const Tile& tile) const { return reinterpret_cast<Token*>(chunk_of(tile, chunks_)); }

  [[nodiscard]] Remainder* remainders(const Tile& tile, int64_t token) const {
    return reinterpret_cast<Remainder*>(tokens(tile) + tile.tokens) + token * chunks_ * kChunk;
  }

  void prepare_token(const Tile& tile, int64_t token) const {
    static_assert(sizeof(FixedPointChunk) == kChunk * sizeof(float));
    float values[kChunk];
    I32 lanes = {};
    I32 nonzeros = {};
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      chunk_as_floats(a_, tile.first_token + token, chunk, values);
      lanes = largest_magnitudes(values, lanes);
      for (int64_t k = 0; k < kChunk; k += kLanes) nonzeros += load<F32>(values + k) != 0 ? I32{} + 1 : I32{};
      memcpy(chunk_of(tile, chunk) + token, values, sizeof(values));
    }
    const uint32_t largest = largest_lane(lanes);
    const int exponent = token_exponent(largest);
    // A float32 sum of n terms may lose n · 2^-24 of each.
    float tolerance = 0;
    for (int lane = 0; lane < kLanes; ++lane) tolerance += static_cast<float>(nonzeros[lane]) * 0x1p-24F;
    Token& own = tokens(tile)[token];
    own = {largest < kInfinityBits ? power_of_two(exponent) : bits_as<float>(kNanBits), 0};
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      FixedPointChunk* to = chunk_of(tile, chunk) + token;
      for (int64_t k = 0; k < kChunk; k += kLanes) {
        store(values + k, load<F32>(reinterpret_cast<const float*>(to) + k) * power_of_two(-exponent));
      }
      if (!encode(values, tolerance, *to)) continue;
      for (int k = 0; k < kChunk; ++k) {
        if (values[k] != 0)
          remainders(tile, token)[own.remainders++] = {static_cast<int32_t>(chunk * kChunk + k), values[k]};
      }
    }
  }

  /// Leaves in `values` each remainder that is over `tolerance` of its value, and zeros. Returns whether there is one.
  NARROWS_KERNEL bool encode(float* values, float tolerance, FixedPointChunk& to) const {
    const auto largest = static_cast<int32_t>(largest_lane(largest_magnitudes(values)));
    // Three signed bytes end a little below 2^23, and so must the largest value.
    const int exponent = clamped(static_cast<int>((static_cast<uint32_t>(largest) + (1U << 17)) >> 23) - 127, -100, 2);
    I32 left = {};
    int32_t fixed_values[kChunk];
    for (int64_t k = 0; k < kChunk; k += kLanes) {
      const auto value = load<F32>(values + k);
      const I32 sizes = magnitudes(value);
      const U32 size = bits_as<U32>(bits_as<F32>(sizes) * power_of_two(kFractionBits - exponent) + 0x1p23F) & 0x7FFFFFU;
      const U32 fixed = value < 0 ? -size : size;
      store(fixed_values + k, fixed);
      const F32 remainder = value - to_floats(fixed) * power_of_two(exponent - kFractionBits);
      const F32 kept = bits_as<F32>(magnitudes(remainder)) > bits_as<F32>(sizes) * tolerance ? remainder : F32{};
      store(values + k, kept);
      left |= magnitudes(kept);
      const U32 digits = (fixed + 0x808080U) ^ 0x808080U;
      NARROWS_UNROLL for (int digit = 0; digit < kDigits; ++digit)
          store_bytes(to.digits[digit] + k, digits >> (8 * digit));
    }
    const int excess = is_integer(b_.type) ? 1 : NibbleReader<CodeType::kMxFp4, ScaleType::kE4M3>::kE2M1Excess;
    if (b_.group_scale_type == ScaleType::kE4M3) {
      for (int span = 0; span < 2; ++span) to.span_offsets[span] = -excess * span_sum(fixed_values, span);
    } else {
      for (int i = 0; i < kDigits; ++i) to.offsets[i] = offset_partials(to.digits[i], excess);
    }
    to.scale = power_of_two(exponent);
    return largest_lane(left) != 0;
  }

  static NARROWS_INLINE int32_t span_sum(const int32_t* values, int span) {
    int32_t sum = 0;
    for (int k = 0; k < kChunk / 2; ++k) sum += values[span * kChunk / 2 + k];
    return sum;
  }

  template <class Reader>
  NARROWS_KERNEL static void add_remainders(const Reader reader, const Remainder* list, int count,
                                            NBlockAccumulators& acc) {
    for (const Remainder* end = list + count; list != end; ++list) {
      const F32 value = broadcast(list->value * power_of_two(kFractionBits));
      NARROWS_UNROLL for (int v = 0; v < kNBlockVectors; ++v) {
        acc[v] = multiply_add(value * reader.column(v, list->column), reader.scale(v, list->column), acc[v]);
      }
    }
  }

  template <class Reader>
  NARROWS_KERNEL static void add_one_token(const Reader reader, const FixedPointChunk* x, int64_t count,
                                           Prefetcher fetch, NBlockAccumulators* __restrict acc) {
    for (int64_t chunk = 0; chunk < count; ++chunk) {
      fetch.step();
      add_chunk<Reader, 1>(reader, chunk, x + chunk, acc);
    }
  }

  template <class Reader>
  NARROWS_KERNEL void add_tokens(const Reader& reader, const Tile& tile, Prefetcher fetch,
                                 NBlockAccumulators* acc) const {
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      fetch.step();
      Unpacked<Reader> weights;
      NARROWS_UNROLL for (int v = 0; v < kNBlockVectors; ++v) {
        NARROWS_UNROLL for (int quad = 0; quad < kChunkQuads; ++quad) weights.quads[quad][v] =
            reader.quad(v, chunk, quad);
        weights.points[v] = reader.zeros(v, chunk);
        NARROWS_UNROLL for (int span = 0; span < Reader::kSpans; ++span) {
          weights.scales[span][v] = reader.scale(v, chunk * kChunk + span * kChunk / Reader::kSpans);
        }
      }
      add_unpacked<Reader, kRegisterTokens>(weights, chunk_of(tile, chunk), tile.tokens, acc);
    }
  }

  /// Takes kTokens at a time, and what is left one by one.
  template <class Reader, int kTokens>
  NARROWS_KERNEL static void add_unpacked(const Unpacked<Reader>& weights, const FixedPointChunk* x, int64_t tokens,
                                          NBlockAccumulators* acc) {
    for (; tokens >= kTokens; tokens -= kTokens, x += kTokens, acc += kTokens) {
      asm("" : : : "memory");  // Keeps the weights out of the registers.
      add_chunk<Reader, kTokens>(weights, 0, x, acc);
    }
    if constexpr (kTokens > 1) {
      if (tokens > 0) add_unpacked<Reader, 1>(weights, x, tokens, acc);
    }
  }

  template <class Reader, int kTokens, class Weights>
  static NARROWS_INLINE void add_chunk(const Weights& weights, int64_t chunk, const FixedPointChunk* x,
                                       NBlockAccumulators* acc) {
    constexpr int kSpanQuads = kChunkQuads / Reader::kSpans;
    NARROWS_UNROLL for (int span = 0; span < Reader::kSpans; ++span) {
      U32 partials[kTokens * kDigits][kNBlockVectors];
      NARROWS_UNROLL for (int v = 0; v < kNBlockVectors; ++v) {
        const U32 zeros = weights.zeros(v, chunk);
        NARROWS_UNROLL for (int i = 0; i < kTokens * kDigits; ++i) {
          partials[i][v] = Reader::kSpans == 1 ? Reader::start(x[i / kDigits].offsets[i % kDigits], zeros) : U32{};
        }
      }
      NARROWS_UNROLL for (int step = 0; step < kSpanQuads; ++step) {
        // The two nibbles of a byte take turns, if both are the span's.
        const int quad = Reader::kSpans == 1 ? step / 2 + step % 2 * kChunkQuads / 2 : span * kSpanQuads + step;
        U32 codes[kNBlockVectors];
        NARROWS_UNROLL for (int v = 0; v < kNBlockVectors; ++v) codes[v] = weights.quad(v, chunk, quad);
        NARROWS_UNROLL for (int i = 0; i < kTokens * kDigits; ++i) {
          const U32 four = broadcast(load<uint32_t>(x[i / kDigits].digits[i % kDigits] + int64_t{quad} * 4));
          NARROWS_UNROLL for (int v = 0; v < kNBlockVectors; ++v) partials[i][v] =
              add_products(partials[i][v], codes[v], four);
        }
      }
      NARROWS_UNROLL for (int v = 0; v < kNBlockVectors; ++v) {
        const F32 scales = weights.scale(v, chunk * kChunk + int64_t{span} * kSpanQuads * 4);
        NARROWS_UNROLL for (int token = 0; token < kTokens; ++token) {
          const auto digit = [&](int i, uint32_t factor) __attribute__((always_inline)) {
            return widen_partials(partials[token * kDigits + i][v], broadcast(factor));
          };
          const U32 low = digit(1, 256) + digit(0, 1);
          // Sixteen products of at most 12 · 2^23 fit in int32.
          const F32 sum = Reader::kSpans == 2
                              ? to_floats((digit(2, 1) << 16) + low + x[token].span_offsets[span])
                              : multiply_add(to_floats(digit(2, 1)), broadcast(0x1p16F), to_floats(low));
          acc[token][v] = multiply_add(sum * x[token].scale, scales, acc[token][v]);
        }
      }
    }
  }

  Activations a_;
  const PackedMatrix& b_;
  int64_t chunks_;
};

template <WeightFormat kFormat>
requires(FixedPointMicrokernel::serves(describe(kFormat))) struct MicrokernelOf<kFormat> {
  using Type = FixedPointMicrokernel;
};

}  // namespace narrows::cpu::NARROWS_ISA
