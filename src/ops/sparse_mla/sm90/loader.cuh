// The loaders: warps that fill the stages with 16-bit entries, and with zeros for skipped terms.
#pragma once

#include "ops/sparse_mla/sm90/records.cuh"

namespace narrows::mla_sm90 {

/// Tiles are loaded in strips, for each of which every lane of one warp counts as an arrival.
inline constexpr int kStripTerms = kWarpSize / kLanesPerRecord;
inline constexpr int kStripsPerTile = kTileTerms / kStripTerms;
inline constexpr int kLoaderArrivals = kStripsPerTile * kWarpSize;

/// What a skipped term reads, in any encoding.
static __device__ const uint4 kZeroRecord[cache_record(CacheEncoding::kV32Fp8).token_bytes / 16] = {};

/// kWarps warps take the strips of all tiles in turn. Only bfloat16 goes with quantized caches.
template <DType kType, int kWarps>
class Loader {
  static_assert(kWarps <= kStripsPerTile, "every warp has to see every note");

 public:
  __device__ __forceinline__ explicit Loader(const Arguments& arguments) : arguments_(arguments) {}

  __device__ __forceinline__ void run(int warp) const {
    Strip strip = read_strip(warp);
    while (!strip.kind.has(TileKind::kStop)) {
      if (kType == DType::kBFloat16 && strip.is_quantized()) {
        strip = decode_strips(strip);
      } else {
        strip = read_strip(strip.kind.has(TileKind::kUnaligned) ? copy_elements(strip) : copy_pieces(strip));
      }
    }
  }

 private:
  static constexpr int kMostStrips = (kStripsPerTile + kWarps - 1) / kWarps;

  struct Strip {
    uint32_t number;
    TileKind kind;
    uint32_t stage;
    EntryAddress own;  // Of own_term().

    __device__ __forceinline__ Tile tile() const { return {number / kStripsPerTile}; }
    __device__ __forceinline__ int first_term() const { return number % kStripsPerTile * kStripTerms; }
    __device__ __forceinline__ int own_term() const { return first_term() + lane_index() / kLanesPerRecord; }
    __device__ __forceinline__ bool is_quantized() const { return kind.encoding() != CacheEncoding::kPlain; }
  };

  __device__ __forceinline__ static Strip read_strip(uint32_t number) {
    Strip strip{number};
    strip.tile().wait(Phase::kNoted);
    const Note& note = strip.tile().note();
    const uint8_t* record = note.records[strip.own_term()];
    if (record == nullptr) record = reinterpret_cast<const uint8_t*>(kZeroRecord);
    return {number, note.header.kind, note.header.stage, {record, record + note.scale_offsets[strip.own_term()]}};
  }

  __device__ __forceinline__ void wait_for_stage(const Strip& strip) const {
    strip.tile().earlier(arguments_.division.shared.stages).wait(Phase::kDone);
  }

  __device__ __forceinline__ static void report(const Strip& strip) {
    __syncwarp();
    if (lane_index() == 0) strip.tile().barrier(Phase::kFilled).arrive(kWarpSize);
  }

  __device__ __forceinline__ static bool opens_tile(uint32_t number) { return number % kStripsPerTile < kWarps; }

  __device__ __forceinline__ Strip decode_strips(const Strip& strip) const {
    using enum CacheEncoding;
    const CacheEncoding encoding = strip.kind.encoding();
    if (encoding == kV32Fp8) return decode_run<kV32Fp8>(strip);
    if (encoding == kV4Fp8) return decode_run<kV4Fp8>(strip);
    return encoding == kV41Fp8 ? decode_run<kV41Fp8>(strip) : decode_run<kV41Fp4>(strip);
  }

  /// Goes on up to a strip that is unaligned or in another encoding, and returns that. Each strip's loads are under way
  /// while the one before it is decoded.
  template <CacheEncoding kEncoding>
  __device__ __forceinline__ Strip decode_run(Strip strip) const {
    RecordPart incoming{};
    const bool aligned = strip.kind.is_aligned(kEncoding);
    if (!aligned) load_unaligned_part<kEncoding>(incoming, strip.own);
    load_aligned_part_if<kEncoding>(aligned, incoming, strip.own);
    for (bool more = true; more;) {
      const Strip next = read_strip(strip.number + kWarps);
      more = next.kind.is_aligned(kEncoding);
      // A warp can only wait for all of its loads, so it does that before it starts the next ones.
      const RecordPart part = take_delivery(incoming, strip.stage % 2);
      load_aligned_part_if<kEncoding>(more, incoming, next.own);
      wait_for_stage(strip);
      store_part<kEncoding>(part, strip.stage, strip.own_term());
      report(strip);
      strip = next;
    }
    return strip;
  }

  /// Copies all of this warp's strips of a tile, and returns the number of its next one. Eight lanes share an entry, so
  /// that each request is a whole row of a box.
  __device__ __forceinline__ uint32_t copy_pieces(const Strip& strip) const {
    const auto term_of = [&](int i) {
      return strip.first_term() + i / 2 * kWarps * kStripTerms + i % 2 * 4 + lane_index() / 8;
    };
    const uint8_t* entries[2 * kMostStrips];
#pragma unroll
    for (int i = 0; i < 2 * kMostStrips; ++i) entries[i] = strip.tile().note().records[term_of(i) % kTileTerms];
    wait_for_stage(strip);

    const int piece = lane_index() % 8;
    uint32_t number = strip.number;
#pragma unroll
    for (int i = 0; i < 2 * kMostStrips; ++i) {
      if (i % 2 == 0 && i > 0 && opens_tile(number)) break;
      const uint32_t to = swizzled(strip.stage, term_of(i), piece);
#pragma unroll
      for (int box = 0; box < kMlaMostDims / kBoxDims; ++box) {
        if (box == kValueBoxes && arguments_.params.work.dims == kMlaValueDims) break;
        cuda::copy_piece(to + box * kBoxBytes, entries[i] + 16 * piece + box * kBoxRowBytes, entries[i] != nullptr);
      }
      if (i % 2 == 1) {
        cuda::arrive_after_pieces(strip.tile().barrier(Phase::kFilled));
        number += kWarps;
      }
    }
    return number;
  }

  /// The same for one strip, whose entries may start at any element.
  __device__ __forceinline__ uint32_t copy_elements(const Strip& strip) const {
    const auto* entry = reinterpret_cast<const uint16_t*>(strip.tile().note().records[strip.own_term()]);
    wait_for_stage(strip);
#pragma unroll 1
    for (int piece = lane_index() % kLanesPerRecord; piece < arguments_.params.work.dims / 8;
         piece += kLanesPerRecord) {
      const uint16_t* from = entry + 8 * piece;
      const auto pair = [&](int i) { return __ldg(from + 2 * i) | uint32_t{__ldg(from + 2 * i + 1)} << 16; };
      cuda::store_shared(swizzled(strip.stage + piece / 8 * kBoxBytes, strip.own_term(), piece % 8),
                         entry == nullptr ? uint4{} : uint4{pair(0), pair(1), pair(2), pair(3)});
    }
    report(strip);
    return strip.number + kWarps;
  }

  const Arguments& arguments_;
};

}  // namespace narrows::mla_sm90
