// The loaders: warps that fill the stages with 16-bit entries, and with zeros for skipped terms.
#pragma once

#include "cuda/cp_async.cuh"
#include "cuda/shared_memory.cuh"
#include "cuda/sm90/cluster.cuh"
#include "cuda/sm90/mbarrier.cuh"
#include "cuda/sm90/warp_specialization.cuh"
#include "ops/sparse_mla/sm90/records.cuh"

namespace narrows::mla_sm90 {

/// Tiles are loaded in strips, for each of which every lane of one warp counts as an arrival.
inline constexpr int kStripTerms = kWarpSize / kLanesPerRecord;
template <class Variant>
inline constexpr int kOwnStrips = kTileTerms / kStripTerms / (Variant::kPaired ? 2 : 1);
/// In a pair, one more announces the bytes of the partner's strip.
template <class Variant>
inline constexpr int kLoaderArrivals = kOwnStrips<Variant>*(kWarpSize + (Variant::kPaired ? 1 : 0));

/// What a skipped term reads, in any encoding.
static __device__ const uint4 kZeroRecord[cache_record(CacheEncoding::kV32Fp8).token_bytes / 16] = {};

/// kWarps warps take the strips of all tiles in turn. Only bfloat16 goes with quantized caches.
template <class Variant, int kWarps>
class Loader {
  static constexpr int kStripsPerTile = kOwnStrips<Variant>;
  static constexpr bool kInParts = Variant::kInParts;
  static_assert(kWarps <= kStripsPerTile, "every warp has to see every note");

 public:
  __device__ __forceinline__ explicit Loader(const Arguments& arguments) : arguments_(arguments) {}

  __device__ __forceinline__ void run(int warp) const {
    Strip strip = read_strip(warp);
    while (!strip.kind.has(TileKind::kStop)) {
      if constexpr (Variant::kPaired) {
        strip = decode_strips(strip);
      } else if (Variant::kType == DType::kBFloat16 && strip.is_quantized()) {
        strip = decode_strips(strip);
      } else {
        strip = read_strip(strip.kind.has(TileKind::kUnaligned) ? copy_elements(strip) : copy_pieces(strip));
      }
    }
  }

 private:
  static constexpr int kMaxStrips = (kStripsPerTile + kWarps - 1) / kWarps;

  struct Strip {
    uint32_t number;
    TileKind kind;
    uint32_t stage;
    EntryAddress own;  // Of own_term().

    __device__ __forceinline__ Tile tile() const { return {number / kStripsPerTile}; }
    __device__ __forceinline__ int first_term() const {
      return (number % kStripsPerTile + (Variant::kPaired ? half_in_pair() * kStripsPerTile : 0)) * kStripTerms;
    }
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
    if (lane_index() == 0) {
      if (kInParts) strip.tile().barrier(Phase::kEarlyFilled).arrive(kWarpSize);
      strip.tile().barrier(Phase::kFilled).arrive(kWarpSize);
    }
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
      if constexpr (Variant::kPaired) send_to_partner<kEncoding>(part, strip);
      report(strip);
      strip = next;
    }
    return strip;
  }

  /// Copies a decoded strip from this block's stage, and announces the bytes of the one that comes in return.
  template <CacheEncoding kEncoding>
  __device__ __forceinline__ static void send_to_partner(const RecordPart& part, const Strip& strip) {
    const cuda::Mbarrier filled = strip.tile().barrier(Phase::kFilled);
    const cuda::Mbarrier partner_filled{in_partner(filled.address)};
    const uint32_t to_partner = partner_filled.address - filled.address;
    if constexpr (cache_record(kEncoding).dims > kMlaValueDims) {
      // From registers: the weights replace this box, which the copy engine might then have yet to read.
      const uint32_t low = swizzled(strip.stage + kValueBoxes * kBoxBytes, strip.own_term(), 2 * record_quarter());
      cuda::st_async(low + to_partner, part.extra[0], partner_filled);
      cuda::st_async((low ^ 16) + to_partner, part.extra[1], partner_filled);
    }
    cuda::fence_proxy_async();
    __syncwarp();
    const uint32_t first = __shfl_sync(kFullMask, strip.stage + strip.first_term() * kBoxRowBytes, 0);
    if (!cuda::elect_one()) return;
#pragma unroll
    for (int box = 0; box < kValueBoxes; ++box) {
      const uint32_t from = first + box * kBoxBytes;
      cuda::bulk_copy_to_cluster(from + to_partner, from, kStripTerms * kBoxRowBytes, partner_filled);
    }
    filled.arrive_and_expect_tx(kStripTerms * 2 * cache_record(kEncoding).dims);
  }

  /// Copies all of this warp's strips of a tile, and returns the number of its next one. Eight lanes share an entry, so
  /// that each request is a whole row of a box.
  __device__ __forceinline__ uint32_t copy_pieces(const Strip& strip) const {
    const auto term_of = [&](int i) {
      return strip.first_term() + i / 2 * kWarps * kStripTerms + i % 2 * 4 + lane_index() / 8;
    };
    const uint8_t* entries[2 * kMaxStrips];
#pragma unroll
    for (int i = 0; i < 2 * kMaxStrips; ++i) entries[i] = strip.tile().note().records[term_of(i) % kTileTerms];
    const int piece = lane_index() % 8;
    const auto copy_part = [&](Phase done, Phase filled, auto takes) {
      strip.tile().earlier(arguments_.division.shared.stages).wait(done);
      uint32_t number = strip.number;
#pragma unroll
      for (int i = 0; i < 2 * kMaxStrips; ++i) {
        if (i % 2 == 0 && i > 0 && opens_tile(number)) break;
        const uint32_t to = swizzled(strip.stage, term_of(i), piece);
#pragma unroll
        for (int box = 0; box < kMlaMostDims / kBoxDims; ++box) {
          if (!takes(box) || (box == kValueBoxes && arguments_.params.work.dims == kMlaValueDims)) continue;
          cuda::cp_async_16(to + box * kBoxBytes, entries[i] + 16 * piece + box * kBoxRowBytes, entries[i] != nullptr);
        }
        if (i % 2 == 1) {
          cuda::cp_async_mbarrier_arrive(strip.tile().barrier(filled));
          number += kWarps;
        }
      }
      return number;
    };
    if constexpr (kInParts) copy_part(Phase::kEarlyDone, Phase::kEarlyFilled, [](int box) { return is_early(box); });
    return copy_part(Phase::kDone, Phase::kFilled, [](int box) { return !kInParts || !is_early(box); });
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
