// Eight-bit weights × floats, in float32. Codes are widened exactly, less their zero points, and activations are not
// rounded.
//
// A partial accumulator runs over a span of 16 columns, and is promoted with the group's scale. One
// or two tokens multiply the weights as they are widened. More share a widened chunk in L1, and add in the same order.
#pragma once

#include <cstdint>

#include "kernels/gemm/cpu/formats/weight_only.h"

namespace narrows::cpu::NARROWS_ISA {

inline constexpr int kSpan = 16;
inline constexpr int kChunkSpans = kChunk / kSpan;

/// Reads the codes of an N block, and their groups.
template <CodeType kType, ScaleType kScaleType>
class PanelReader : public GroupReader<kScaleType> {
 public:
  PanelReader(const PackedMatrix& b, const NBlock& n_block) : GroupReader<kScaleType>(b, n_block), n_block_(n_block) {}

  /// Calls use(span, column in the span, weights) for a chunk. The spans take turns, which hides the latency of sums.
  template <class Use>
  NARROWS_INLINE void widen_chunk(int64_t chunk, const Use& use) const {
    constexpr int kSpanQuads = kSpan / 4;
    U32 zeros[kNBlockVectors];
    NARROWS_UNROLL for (int v = 0; v < kNBlockVectors; ++v) zeros[v] =
        this->zero_points(v, chunk * kChunk, panel_flip(kType));
    NARROWS_UNROLL for (int quad = 0; quad < kSpanQuads; ++quad) {
      U32 quads[kChunkSpans][kNBlockVectors];
      NARROWS_UNROLL for (int span = 0; span < kChunkSpans; ++span) {
        NARROWS_UNROLL for (int v = 0; v < kNBlockVectors; ++v) {
          quads[span][v] =
              load<U32>(n_block_.codes[v] + (chunk * kChunkQuads + (span * kSpanQuads + quad)) * kQuadStride);
        }
      }
      NARROWS_UNROLL for (int byte = 0; byte < 4; ++byte) {
        NARROWS_UNROLL for (int span = 0; span < kChunkSpans; ++span) {
          F32 weights[kNBlockVectors];
          NARROWS_UNROLL for (int v = 0; v < kNBlockVectors; ++v) {
            const U32 codes = quads[span][v] >> (8 * byte);
            weights[v] = is_integer(kType) ? to_floats((codes & 255U) - zeros[v]) : decode_lanes(kType, codes);
          }
          use(span, quad * 4 + byte, weights);
        }
      }
    }
  }

 private:
  NBlock n_block_;
};

/// One class serves all its formats, so that the driver and the loop for many tokens are compiled once.
class WideningMicrokernel {
 public:
  /// Several register tiles, which share the cost of widening.
  static constexpr int kTileTokens = 8 * kFloatTileTokens;

  WideningMicrokernel(const Activations& a, const PackedMatrix& b) : a_(a), b_(b), chunks_(a.chunks()) {}

  [[nodiscard]] int64_t tile_bytes() const {
    return smaller<int64_t>(kTileTokens, a_.tokens) * (chunks_ * kChunk + 1) * int64_t{sizeof(float)};
  }

  void prepare(const Tile& tile) const {
    for (int64_t token = 0; token < tile.tokens; ++token) {
      I32 largest = {};
      for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
        float* to = values(tile, chunk) + token * kChunk;
        chunk_as_floats(a_, tile.first_token + token, chunk, to);
        largest = largest_magnitudes(to, largest);
      }
      const int exponent = token_exponent(largest_lane(largest));
      token_scales(tile)[token] = power_of_two(exponent);
      for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
        float* to = values(tile, chunk) + token * kChunk;
        for (int64_t k = 0; k < kChunk; k += kLanes) store(to + k, load<F32>(to + k) * power_of_two(-exponent));
      }
    }
  }

  void multiply(const Tile& tile, const NBlock& n_block, const Prefetcher& fetch, NBlockAccumulators* acc) const {
    with_format(b_.format, [&](auto tag) {
      constexpr FormatDescriptor kFormat = describe(decltype(tag)::value);
      if constexpr (is_widened(kFormat)) {
        using Reader = PanelReader<*kFormat.weight_type, kFormat.group_scale_type>;
        const Reader reader(b_, n_block);
        if (tile.tokens == 1) {
          multiply_few<1>(tile, reader, fetch, acc);
        } else if (tile.tokens == 2) {
          multiply_few<2>(tile, reader, fetch, acc);
        } else {
          multiply_many(tile, reader, fetch, acc);
        }
        for (int64_t token = 0; token < tile.tokens; ++token) {
          for (F32& full : acc[token]) full *= token_scales(tile)[token];
        }
      }
    });
  }

  static constexpr bool is_widened(const FormatDescriptor& format) {
    return format.weight_type && codes_per_byte(*format.weight_type) == 1 && !format.activation_type;
  }

 private:
  struct WidenedSpan {
    NBlockAccumulators columns[kSpan];
    NBlockAccumulators scales;
  };

  [[nodiscard]] static float* values(const Tile& tile, int64_t chunk) {
    return reinterpret_cast<float*>(tile.data) + chunk * tile.tokens * kChunk;
  }

  [[nodiscard]] float* token_scales(const Tile& tile) const { return values(tile, chunks_); }

  template <int kTokens, class Reader>
  NARROWS_KERNEL void multiply_few(const Tile& tile, const Reader& reader, Prefetcher fetch,
                                   NBlockAccumulators* __restrict acc) const {
    memset(acc, 0, kTokens * sizeof(NBlockAccumulators));
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      fetch.step();
      const float* x = values(tile, chunk);
      F32 partials[kChunkSpans][kTokens][kNBlockVectors] = {};
      reader.widen_chunk(
          chunk, [&](int span, int column, const F32* weights) __attribute__((always_inline)) {
            add_column(x + span * kSpan + column, weights, partials[span]);
          });
      NARROWS_UNROLL for (int span = 0; span < kChunkSpans; ++span) {
        NBlockAccumulators scales;
        NARROWS_UNROLL for (int v = 0; v < kNBlockVectors; ++v) scales[v] = reader.scale(v, chunk * kChunk);
        promote(partials[span], scales, acc);
      }
    }
  }

  template <class Reader>
  NARROWS_KERNEL void multiply_many(const Tile& tile, const Reader& reader, Prefetcher fetch,
                                    NBlockAccumulators* acc) const {
    memset(acc, 0, tile.tokens * sizeof(NBlockAccumulators));
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      fetch.step();
      WidenedSpan spans[kChunkSpans];
      reader.widen_chunk(
          chunk, [&](int span, int column, const F32* weights) __attribute__((always_inline)) {
            NARROWS_UNROLL for (int v = 0; v < kNBlockVectors; ++v) spans[span].columns[column][v] = weights[v];
          });
      NARROWS_UNROLL for (int span = 0; span < kChunkSpans; ++span) {
        NARROWS_UNROLL for (int v = 0; v < kNBlockVectors; ++v) spans[span].scales[v] = reader.scale(v, chunk * kChunk);
      }
      add_widened_chunk(spans, values(tile, chunk), tile.tokens, acc);
    }
  }

  /// Takes kTokens at a time, and what is left in one smaller register tile.
  template <int kTokens = kFloatTileTokens>
  NARROWS_KERNEL static void add_widened_chunk(const WidenedSpan* spans, const float* x, int64_t tokens,
                                               NBlockAccumulators* __restrict acc) {
    for (; tokens >= kTokens; tokens -= kTokens, x += kTokens * kChunk, acc += kTokens) {
      _Pragma("GCC unroll 1") for (int span = 0; span < kChunkSpans; ++span) {
        F32 partials[kTokens][kNBlockVectors] = {};
        _Pragma("GCC unroll 4") for (int column = 0; column < kSpan; ++column) {
          add_column(x + span * kSpan + column, spans[span].columns[column], partials);
        }
        promote(partials, spans[span].scales, acc);
      }
    }
    if constexpr (kTokens > 1) {
      if (tokens > 0) add_widened_chunk<kTokens - 1>(spans, x, tokens, acc);
    }
  }

  template <int kTokens>
  static NARROWS_INLINE void add_column(const float* x, const F32* weights, F32 (&partials)[kTokens][kNBlockVectors]) {
    NARROWS_UNROLL for (int token = 0; token < kTokens; ++token) {
      const F32 value = broadcast(x[token * kChunk]);
      NARROWS_UNROLL for (int v = 0; v < kNBlockVectors; ++v) {
        partials[token][v] = multiply_add(weights[v], value, partials[token][v]);
      }
    }
  }

  template <int kTokens>
  static NARROWS_INLINE void promote(const F32 (&partials)[kTokens][kNBlockVectors], const F32* scales,
                                     NBlockAccumulators* acc) {
    NARROWS_UNROLL for (int token = 0; token < kTokens; ++token) {
      NARROWS_UNROLL for (int v = 0; v < kNBlockVectors; ++v) {
        acc[token][v] = multiply_add(partials[token][v], scales[v], acc[token][v]);
      }
    }
  }

  Activations a_;
  const PackedMatrix& b_;
  int64_t chunks_;
};

template <WeightFormat kFormat>
requires(WideningMicrokernel::is_widened(describe(kFormat))) struct MicrokernelOf<kFormat> {
  using Type = WideningMicrokernel;
};

}  // namespace narrows::cpu::NARROWS_ISA
