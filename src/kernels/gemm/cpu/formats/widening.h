// Weights of any code type × floats, in float32. Codes are widened exactly, less their zero points, and activations are
// not rounded. E4M3 activations are converted once.
//
// A partial accumulator runs over a span of 16 columns, the smallest group, and is promoted with the group's scale. One
// or two tokens multiply the weights as they are widened. More share a widened chunk in L1, and add in the same order.
#pragma once

#include <cstdint>

#include "cpu/vector_formats.h"
#include "kernels/gemm/cpu/microkernel.h"

namespace narrows::cpu::NARROWS_ISA {

inline constexpr int kSpan = 16;
inline constexpr int kChunkSpans = kChunk / kSpan;

/// Reads the codes, scales and zero points of an N block.
template <CodeType kType, ScaleType kScaleType>
class PanelReader {
 public:
  static constexpr bool kHasNibbles = codes_per_byte(kType) == 2;
  /// Widened codes are too large by its inverse. Four-bit ones pass through a lane's top byte, and E2M1 is doubled.
  static constexpr float kUnit = kType == CodeType::kMxFp4 ? 0x1p-25F : kHasNibbles ? 0x1p-24F : 1;

  PanelReader(const PackedMatrix& b, const NBlock& n_block) {
    // A weight without groups or zero points reads the same neutral ones for every group.
    static constexpr uint16_t kOnes[kPanelRows] = {0x3C00, 0x3C00, 0x3C00, 0x3C00, 0x3C00, 0x3C00, 0x3C00, 0x3C00,
                                                   0x3C00, 0x3C00, 0x3C00, 0x3C00, 0x3C00, 0x3C00, 0x3C00, 0x3C00};
    if (b.group_size != 0) {
      group_shift_ = __builtin_ctzll(b.group_size);
      group_stride_ = kPanelRows * b.group_bytes();
    }
    for (int v = 0; v < kNBlockVectors; ++v) {
      const int64_t row = n_block.vector_row[v];
      codes_[v] = n_block.codes[v];
      scales_[v] = reinterpret_cast<const uint8_t*>(kOnes);
      if (b.group_size == 0) continue;
      const uint8_t* run = b.group_byte(row / kPanelRows * b.groups * group_stride_);
      scales_[v] = run + row % kPanelRows * scale_bytes(kScaleType);
      if (b.has_zero_points) zero_points_[v] = run + kPanelRows * scale_bytes(kScaleType) + row % kPanelRows;
    }
  }

  [[nodiscard]] NARROWS_INLINE F32 scale(int v, int64_t chunk, int span) const {
    const uint8_t* from =
        scales_[v] + group_offset(chunk * kChunk + (kScaleType == ScaleType::kE4M3 ? span * kSpan : 0));
    if constexpr (kScaleType == ScaleType::kFloat16) {
      return load_float16(from);
    } else if constexpr (kScaleType == ScaleType::kE4M3) {
      // It is neither negative nor NaN. The second reading is the smaller one just where the code is subnormal.
      const auto normal = bits_as<F32>((load_bytes(from) << 20) + (120U << 23));
      const F32 subnormal = multiply_add(normal, broadcast(2.0F), broadcast(-0x1p-6F));
      return subnormal < normal ? subnormal : normal;
    } else {
      const I32 exponent = 127 - bits_as<I32>(load_bytes(from) & 255U);
      return bits_as<F32>((exponent > 0 ? exponent : I32{}) << 23);
    }
  }

  /// Calls use(span, column in the span, weights) for a chunk. The spans take turns, which hides the latency of sums.
  template <class Use>
  NARROWS_INLINE void widen_chunk(int64_t chunk, const Use& use) const {
    constexpr int kSpanQuads = kSpan / 4;
    U32 zeros[kNBlockVectors];
    NARROWS_UNROLL for (int v = 0; v < kNBlockVectors; ++v) zeros[v] = zero_points(v, chunk);
    const int64_t start = chunk * (kHasNibbles ? kSpanQuads : kChunkQuads) * kQuadStride;
    NARROWS_UNROLL for (int quad = 0; quad < kSpanQuads; ++quad) {
      U32 quads[kChunkSpans][kNBlockVectors];
      NARROWS_UNROLL for (int span = 0; span < kChunkSpans; ++span) {
        NARROWS_UNROLL for (int v = 0; v < kNBlockVectors; ++v) {
          const auto bytes =
              load<U32>(codes_[v] + start + (kHasNibbles ? quad : span * kSpanQuads + quad) * kQuadStride);
          quads[span][v] = kHasNibbles ? signed_bytes((bytes >> (4 * span)) & 0x0F0F0F0FU, zeros[v]) : bytes;
        }
      }
      NARROWS_UNROLL for (int byte = 0; byte < 4; ++byte) {
        NARROWS_UNROLL for (int span = 0; span < kChunkSpans; ++span) {
          F32 weights[kNBlockVectors];
          NARROWS_UNROLL for (int v = 0; v < kNBlockVectors; ++v) weights[v] = widen(quads[span][v], byte, zeros[v]);
          use(span, quad * 4 + byte, weights);
        }
      }
    }
  }

 private:
  [[nodiscard]] NARROWS_INLINE int64_t group_offset(int64_t k) const {
    return kScaleType == ScaleType::kE4M3 ? k / kSpan * kPanelRows : (k >> group_shift_) * group_stride_;
  }

  /// As stored, and for int4 in each byte of a lane.
  [[nodiscard]] NARROWS_INLINE U32 zero_points(int v, int64_t chunk) const {
    constexpr uint32_t kSpread = kHasNibbles ? 0x01010101U : 1;
    if (!is_integer(kType) || zero_points_[0] == nullptr) return broadcast((kHasNibbles ? 8 : 128) * kSpread);
    return (load_bytes(zero_points_[v] + group_offset(chunk * kChunk)) & 255U) * kSpread;
  }

  static NARROWS_INLINE U32 signed_bytes(U32 nibbles, U32 zeros) {
    using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));
    static constexpr int8_t kTwiceE2M1[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    if (kType == CodeType::kMxFp4) return look_up_bytes(kTwiceE2M1, nibbles);
    return bits_as<U32>(bits_as<Bytes>(nibbles) - bits_as<Bytes>(zeros));
  }

  static NARROWS_INLINE F32 widen(U32 quads, int byte, U32 zeros) {
    if (kHasNibbles) return to_floats(byte_on_top(quads, byte));
    const U32 codes = quads >> (8 * byte);
    return is_integer(kType) ? to_floats((codes & 255U) - zeros) : decode_lanes(kType, codes);
  }

  const uint8_t* codes_[kNBlockVectors] = {};
  const uint8_t* scales_[kNBlockVectors] = {};
  const uint8_t* zero_points_[kNBlockVectors] = {};
  int group_shift_ = 0;
  int64_t group_stride_ = 0;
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

  /// Each token is divided by a power of two near its largest magnitude, so that no sum leaves float32's range.
  void prepare(const Tile& tile) const {
    for (int64_t token = 0; token < tile.tokens; ++token) {
      I32 largest = {};
      for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
        float* to = values(tile, chunk) + token * kChunk;
        convert_chunk(tile.first_token + token, chunk, to);
        for (int64_t k = 0; k < kChunk; k += kLanes) {
          const I32 sizes = magnitudes(load<F32>(to + k));
          largest = sizes > largest ? sizes : largest;
        }
      }
      const int exponent = clamped(static_cast<int>(largest_lane(largest) >> 23) - 127, -126, 126);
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
          for (F32& full : acc[token]) full = full * Reader::kUnit * token_scales(tile)[token];
        }
      }
    });
  }

  static constexpr bool is_widened(const FormatDescriptor& format) {
    return format.weight_type && (!format.activation_type || format.weight_type == CodeType::kMxFp4);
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

  void convert_chunk(int64_t token, int64_t chunk, float* to) const {
    uint8_t stored[kChunk * sizeof(float)];
    if (!a_.is_float) {
      a_.copy_chunk(token, chunk, stored);
      for (int64_t k = 0; k < kChunk; k += kLanes) store(to + k, decode_lanes(CodeType::kFp8, load_bytes(stored + k)));
    } else if (a_.dtype == DType::kFloat32) {
      a_.copy_chunk<sizeof(float)>(token, chunk, to);
    } else {
      a_.copy_chunk<sizeof(uint16_t)>(token, chunk, stored);
      for (int64_t k = 0; k < kChunk; k += kLanes) store(to + k, load_floats(stored, a_.dtype, k));
    }
  }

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
        NARROWS_UNROLL for (int v = 0; v < kNBlockVectors; ++v) scales[v] = reader.scale(v, chunk, span);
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
        NARROWS_UNROLL for (int v = 0; v < kNBlockVectors; ++v) spans[span].scales[v] = reader.scale(v, chunk, span);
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
