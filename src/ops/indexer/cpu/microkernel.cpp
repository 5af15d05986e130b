// Each SIMD lane holds one head. Codes are converted to 32-bit words (four int8, two int16 or one float), and a key's
// words are broadcast one after another. So keys need no transpose, and every key goes through the same operations in
// the same order, which makes equal keys tie exactly.
#include "ops/indexer/cpu/microkernel.h"

#include <utility>

#include "cpu/vector_formats.h"

namespace narrows::cpu::NARROWS_ISA {
namespace {

/// The register tile: vectors of heads, by keys.
constexpr int64_t kTileVectors = 2;
constexpr int64_t kTileHeads = kTileVectors * kLanes;
constexpr int64_t kTileKeys = kLanes == 16 ? 8 : 4;
constexpr int64_t kPrefetchKeys = 32;

/// Twice the values of the E2M1 codes in kVectorBytes / 2 bytes, as int8.
NARROWS_INLINE U32 double_e2m1(const uint8_t* pairs) {
  using I8 = int8_t __attribute__((vector_size(kVectorBytes)));
  const U16 words = load_bytes_as_words(pairs);
  const auto codes = bits_as<I8>((words & 0x000F) | ((words << 4) & 0x0F00));
  const I8 fields = codes & 7;
  const I8 sizes = (fields > 4 ? fields + fields - 4 : fields) + ((fields == 7) & 2);
  return bits_as<U32>(codes > 7 ? -sizes : sizes);
}

/// The arithmetic of one format.
template <CodeType kType>
struct DotProduct {
  /// Whether it uses the u8 × s8 dot product. Keys get 128 added to make them unsigned, and the accumulator starts at
  /// -kQuadExcess · Σ q to cancel that.
  static constexpr bool kBytes = kType == CodeType::kMxFp4 || (kType == CodeType::kInt8 && !kNarrowPartials);
  static constexpr bool kFloats = kType != CodeType::kMxFp4 && kType != CodeType::kInt8;
  static constexpr int64_t kWords = kFloats ? kHeadSize : kHeadSize / (kBytes ? 4 : 2);
  static constexpr int64_t kGroups = scale_groups(kType);
  static constexpr int64_t kGroupWords = kWords / kGroups;
  static constexpr uint32_t kKeyOffset = kBytes ? 0x80808080U : 0;

  /// One vector of the words of a head or key, from word `first` on.
  NARROWS_INLINE static U32 upconvert(const uint8_t* codes, int64_t first) {
    if (kFloats) return bits_as<U32>(decode_lanes(kType, load_bytes(codes + first)));
    if (kType == CodeType::kMxFp4) return double_e2m1(codes + first * 2);
    return kBytes ? load<U32>(codes + first * 4) : bits_as<U32>(load_bytes_as_words(codes + first * 2));
  }

  NARROWS_INLINE static U32 add(U32 acc, U32 key, U32 heads) {
    if (kFloats) return bits_as<U32>(multiply_add(bits_as<F32>(key), bits_as<F32>(heads), bits_as<F32>(acc)));
    return kBytes ? add_quads(acc, key, heads) : add_pairs(acc, key, heads);
  }

  NARROWS_INLINE static F32 finish(U32 acc) { return kFloats ? bits_as<F32>(acc) : to_floats(acc); }
};

template <CodeType kType>
void prepare_head(const IndexerParams& params, int64_t row, int64_t head, PreparedQuery& query) {
  using Dot = DotProduct<kType>;
  uint32_t words[Dot::kWords];
  for (int64_t first = 0; first < Dot::kWords; first += kLanes) {
    store(words + first, Dot::upconvert(params.query(row, head), first));
  }
  uint32_t* column = query.words + head / kTileHeads * kTileHeads * Dot::kWords + head % kTileHeads;
  for (int64_t word = 0; word < Dot::kWords; ++word) column[word * kTileHeads] = words[word];
  for (int64_t group = 0; group < Dot::kGroups; ++group) {
    const auto* bytes = reinterpret_cast<const int8_t*>(words + group * Dot::kGroupWords);
    int32_t sum = 0;
    for (int64_t index = 0; Dot::kBytes && index < Dot::kGroupWords * 4; ++index) sum += bytes[index];
    query.initial_acc[group][head] = static_cast<uint32_t>(sum * -kQuadExcess);
    query.mx_scales[group][head] = params.query_scale(row, head, group);
  }
  constexpr float kUndoDoubling = kType == CodeType::kMxFp4 ? 0.25F : 1;
  query.weights[head] = params.weight(row, head) * (is_mx(kType) ? kUndoDoubling : params.query_scale(row, head, 0));
}

template <CodeType kType>
void prepare(const IndexerParams& params, int64_t row, PreparedQuery& query) {
  if (params.heads % kTileHeads != 0) memset(&query, 0, sizeof(query));
  for (int64_t head = 0; head < params.heads; ++head) prepare_head<kType>(params, row, head, query);
}

template <CodeType kType>
class KeyTile {
  using Dot = DotProduct<kType>;
  using Dots = F32[kTileKeys][kTileVectors];

 public:
  /// Converts the keys from `first` on. Past the end of the batch it repeats the last one.
  NARROWS_INLINE KeyTile(const IndexerKeys& keys, const KeyBatch& batch, int64_t first) {
    for (int64_t key = 0; key < kTileKeys; ++key) {
      const int64_t index = smaller(first + key, batch.count - 1);
      const uint8_t* ahead = batch.codes[smaller(index + kPrefetchKeys, batch.count - 1)];
      __builtin_prefetch(ahead);
      __builtin_prefetch(ahead + kHeadSize / codes_per_byte(kType) - 1);
      const uint8_t* codes = batch.codes[index];
      for (int64_t word = 0; word < Dot::kWords; word += kLanes) {
        store(words_[key] + word, Dot::upconvert(codes, word) ^ Dot::kKeyOffset);
      }
      for (int64_t group = 0; is_mx(kType) && group < kMxGroups; ++group) {
        mx_scales_[key][group] = load_scale(keys.scale, DType::kUInt8, batch.scale_indices[index] + group);
      }
    }
  }

  /// Adds weight · ReLU(q · k) for kTileHeads heads to each key's vector of totals.
  NARROWS_KERNEL void add_heads(const PreparedQuery& query, int64_t first_head, int64_t heads, F32* totals) const {
    Dots dots = {};
    for (int64_t group = 0; group < Dot::kGroups; ++group) add_group(query, first_head, group, dots);
    NARROWS_UNROLL for (int64_t v = 0; v < kTileVectors; ++v) {
      const int64_t head = first_head + v * kLanes;
      const auto weights = load<F32>(query.weights + head);
      // The zeros of a missing head would turn an infinite code into NaN.
      const I32 missing = bits_as<I32>(lane_numbers()) >= static_cast<int32_t>(heads - head);
      NARROWS_UNROLL for (int64_t key = 0; key < kTileKeys; ++key) {
        totals[key] = multiply_add(weights, ((dots[key][v] < 0) | missing) ? F32{} : dots[key][v], totals[key]);
      }
    }
  }

 private:
  NARROWS_INLINE void add_group(const PreparedQuery& query, int64_t first_head, int64_t group, Dots& dots) const {
    U32 acc[kTileKeys][kTileVectors];
    NARROWS_UNROLL for (int64_t v = 0; v < kTileVectors; ++v) {
      NARROWS_UNROLL for (auto& sum : acc) sum[v] = load<U32>(query.initial_acc[group] + first_head + v * kLanes);
    }
    _Pragma("GCC unroll 1") for (int64_t word = group * Dot::kGroupWords; word < (group + 1) * Dot::kGroupWords;
                                 ++word) {
      const uint32_t* heads = query.words + first_head * Dot::kWords + word * kTileHeads;
      NARROWS_UNROLL for (int64_t key = 0; key < kTileKeys; ++key) {
        NARROWS_UNROLL for (int64_t v = 0; v < kTileVectors; ++v) {
          acc[key][v] = Dot::add(acc[key][v], broadcast(words_[key][word]), load<U32>(heads + v * kLanes));
        }
      }
    }
    NARROWS_UNROLL for (int64_t v = 0; v < kTileVectors; ++v) {
      const auto scales = load<F32>(query.mx_scales[group] + first_head + v * kLanes);
      NARROWS_UNROLL for (int64_t key = 0; key < kTileKeys; ++key) {
        const F32 sum = Dot::finish(acc[key][v]);
        dots[key][v] = is_mx(kType) ? multiply_add(sum, scales * mx_scales_[key][group], dots[key][v]) : sum;
      }
    }
  }

  alignas(64) uint32_t words_[kTileKeys][Dot::kWords];
  float mx_scales_[kTileKeys][kMxGroups];
};

/// The sums of neighbouring lanes: first those of `a`, and then those of `b`.
template <size_t... kLane>
NARROWS_INLINE F32 add_neighbours(F32 a, F32 b, std::index_sequence<kLane...>) {
  return __builtin_shufflevector(a, b, (2 * kLane)...) + __builtin_shufflevector(a, b, (2 * kLane + 1)...);
}

/// Lane i is the sum of the lanes of vector i.
template <int64_t kVectors>
NARROWS_INLINE F32 sum_each(const F32* vectors) {
  if constexpr (kVectors == 1) {
    return *vectors;
  } else {
    return add_neighbours(sum_each<kVectors / 2>(vectors), sum_each<kVectors / 2>(vectors + kVectors / 2),
                          std::make_index_sequence<kLanes>());
  }
}

/// The float scales of kLanes keys.
NARROWS_INLINE F32 key_scales(const IndexerKeys& keys, const KeyBatch& batch, int64_t first) {
  uint16_t float16s[kLanes];
  float floats[kLanes];
  const bool is_float16 = keys.scale_dtype == DType::kFloat16;
  for (int64_t lane = 0; lane < kLanes; ++lane) {
    const int64_t index = batch.scale_indices[smaller(first + lane, batch.count - 1)];
    float16s[lane] = is_float16 ? static_cast<const uint16_t*>(keys.scale)[index] : 0;
    floats[lane] = is_float16 ? 0 : static_cast<const float*>(keys.scale)[index];
  }
  return is_float16 ? load_float16(float16s) : load<F32>(floats);
}

template <CodeType kType>
void score(const IndexerParams& params, const PreparedQuery& query, KeyBatch& batch) {
  float scores[KeyBatch::kCapacity];
  const int64_t count = batch.count;
  for (int64_t first = 0; first < count; first += kLanes) {
    const F32 scales = is_mx(kType) ? broadcast(1.0F) : key_scales(params.keys, batch, first);
    F32 totals[kLanes] = {};
    for (int64_t key = 0; key < kLanes; key += kTileKeys) {
      const KeyTile<kType> tile(params.keys, batch, first + key);
      for (int64_t head = 0; head < params.heads; head += kTileHeads) {
        tile.add_heads(query, head, params.heads, totals + key);
      }
    }
    store(scores + first, sum_each<kLanes>(totals) * scales);
  }
  for (int64_t key = 0; key < count; ++key) batch.scores[key] = ordered_score(scores[key]);
}

template <CodeType kType>
constexpr IndexerMicrokernels kMicrokernels = {prepare<kType>, score<kType>};

}  // namespace
}  // namespace narrows::cpu::NARROWS_ISA

namespace narrows {

template <>
IndexerMicrokernels indexer_microkernels<cpu::Isa::NARROWS_ISA>(CodeType type) {
  using cpu::NARROWS_ISA::kMicrokernels;
  if (type == CodeType::kInt8) return kMicrokernels<CodeType::kInt8>;
  if (type == CodeType::kFp8) return kMicrokernels<CodeType::kFp8>;
  if (type == CodeType::kHiFloat8) return kMicrokernels<CodeType::kHiFloat8>;
  return type == CodeType::kMxFp8 ? kMicrokernels<CodeType::kMxFp8> : kMicrokernels<CodeType::kMxFp4>;
}

}  // namespace narrows
