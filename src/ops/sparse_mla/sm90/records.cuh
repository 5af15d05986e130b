// Quantized records on their way through registers. Four lanes share a record, and each takes 16 of every 64 bytes.
#pragma once

#include "cuda/convert.cuh"
#include "cuda/global_memory.cuh"
#include "cuda/shared_memory.cuh"
#include "ops/sparse_mla/sm90/block.cuh"

namespace narrows::mla_sm90 {

inline constexpr int kLanesPerRecord = 4;

__device__ __forceinline__ int record_quarter() { return lane_index() % kLanesPerRecord; }

/// One lane's part of a record in any encoding.
struct RecordPart {
  uint4 codes[kValueBoxes];
  uint4 extra[2];  // 16 elements of the bfloat16 tail, or the 32 scales of FP4.
  uint2 scales[2];
};

/// Calls load(words, from) for each of a lane's pieces of a record.
template <CacheEncoding kEncoding, class Load>
__device__ __forceinline__ void for_each_piece(RecordPart& part, EntryAddress address, Load load) {
  constexpr CacheRecord kRecord = cache_record(kEncoding);
  constexpr bool kFourBits = kRecord.codes == CodeType::kMxFp4;
#pragma unroll
  for (int i = 0; i < (kRecord.scale_bytes > 8 ? 2 : 1); ++i) {
    kFourBits ? load(part.extra[i], address.scales + 16 * i) : load(part.scales[i], address.scales + 8 * i);
  }
#pragma unroll
  for (int i = 0; i < kRecord.coded_dims / (kFourBits ? 128 : 64); ++i) {
    load(part.codes[i], address.data + 16 * record_quarter() + 64 * i);
  }
#pragma unroll
  for (int i = 0; i < (kRecord.dims - kRecord.coded_dims) / 32; ++i) {
    load(part.extra[i], address.data + kRecord.tail_offset + 32 * record_quarter() + 16 * i);
  }
}

template <CacheEncoding kEncoding>
__device__ __forceinline__ void load_aligned_part_if(bool condition, RecordPart& part, EntryAddress address) {
  for_each_piece<kEncoding>(
      part, address, [=](auto& words, const uint8_t* from) { cuda::load_evict_first_if(condition, words, from); });
}

template <CacheEncoding kEncoding>
__device__ __forceinline__ void load_unaligned_part(RecordPart& part, EntryAddress address) {
  for_each_piece<kEncoding>(part, address, [](auto& words, const uint8_t* from) {
#pragma unroll
    for (int i = 0; i < sizeof(words) / 4; ++i) (&words.x)[i] = __ldg(reinterpret_cast<const uint32_t*>(from) + i);
  });
}

/// A copy that waits for the part's loads and frees its registers. The compiler would put off a plain one, so this adds
/// a `zero` that it cannot know.
__device__ __forceinline__ RecordPart take_delivery(RecordPart part, uint32_t zero) {
  const auto add = [=](uint32_t& word) { asm volatile("add.u32 %0, %0, %1;" : "+r"(word) : "r"(zero)); };
  const auto add_to_all = [&](auto& pieces) {
#pragma unroll
    for (auto& words : pieces) {
#pragma unroll
      for (int i = 0; i < sizeof(words) / 4; ++i) add((&words.x)[i]);
    }
  };
  add_to_all(part.codes), add_to_all(part.extra), add_to_all(part.scales);
  return part;
}

__device__ __forceinline__ uint32_t word_of(const uint4& words, int index) {
  return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

/// The scale of a lane's codes in a box: float32 bits for V3.2, and otherwise bfloat16 in both halves.
template <CacheEncoding kEncoding>
__device__ __forceinline__ uint32_t scale_of_box(const RecordPart& part, int box) {
  constexpr int kGroupSize = cache_record(kEncoding).group_size;
  const uint4 scales{part.scales[0].x, part.scales[0].y, part.scales[1].x, part.scales[1].y};
  const int group = box * kBoxDims / kGroupSize;
  if constexpr (kEncoding == CacheEncoding::kV32Fp8) return word_of(scales, group);
  const int byte = group % 4 + 16 * record_quarter() / kGroupSize;
  const uint32_t exponents = cuda::permute_bytes(word_of(scales, group / 4), 0, 0x4040 + 0x0101 * byte);
  // E8M0 code 0 is a denormal. Code 255 becomes infinity here, and infinity × 0 makes the NaN that it stands for.
  const uint32_t pair = __vmaxu2(exponents << 7, 0x00400040U);
  return cuda::multiply_add_bfloat16(pair, 0, pair);
}

template <CacheEncoding kEncoding>
__device__ __forceinline__ uint4 decode_e4m3(uint32_t low, uint32_t high, uint32_t scale) {
  const auto pair = [&](uint16_t codes) {
    const float2 values = cuda::unpack_e4m3_pair(codes);
    if constexpr (kEncoding == CacheEncoding::kV32Fp8) {
      return cuda::pack_pair<DType::kBFloat16>(values.x * bits_float(scale), values.y * bits_float(scale));
    }
    return cuda::multiply_bfloat16(cuda::pack_pair<DType::kBFloat16>(values.x, values.y), scale);
  };
  const ushort2 first = cuda::split_word(low);
  const ushort2 second = cuda::split_word(high);
  return {pair(first.x), pair(first.y), pair(second.x), pair(second.y)};
}

/// Writes a lane's 16 dimensions of each box. The eight lanes of two neighbouring terms meet in no bank.
template <CacheEncoding kEncoding>
__device__ __forceinline__ void store_part(const RecordPart& part, uint32_t stage, int term) {
  constexpr CacheRecord kRecord = cache_record(kEncoding);
  constexpr int kBoxes = kRecord.coded_dims / kBoxDims;
  const uint32_t low = swizzled(stage, term, 2 * record_quarter());
  const uint32_t high = low ^ 16;
  if constexpr (kRecord.coded_dims < kRecord.dims) {
    cuda::store_shared(low + kBoxes * kBoxBytes, part.extra[0]);
    cuda::store_shared(high + kBoxes * kBoxBytes, part.extra[1]);
  }
#pragma unroll
  for (int box = 0; box < kBoxes; ++box) {
    const uint32_t scale = scale_of_box<kEncoding>(part, box);
    const uint4& codes = part.codes[box];
    cuda::store_shared(low + box * kBoxBytes, decode_e4m3<kEncoding>(codes.x, codes.y, scale));
    cuda::store_shared(high + box * kBoxBytes, decode_e4m3<kEncoding>(codes.z, codes.w, scale));
  }
}

/// Eight E2M1 codes times a scale that is in both halves of a word.
__device__ __forceinline__ uint4 decode_e2m1(uint32_t codes, uint32_t scale) {
  const auto pair = [&](int byte) {
    // Each half gets a code at bits 4 to 7, under eight copies of its sign.
    const uint32_t extended = cuda::permute_bytes(codes << 4, codes, 0xC480 + 0x1111 * byte);
    // With its sign at bit 15 and the rest from bit 6 on, a code is the bfloat16 of a value 2^126 times smaller.
    return cuda::multiply_bfloat16(extended << 2 & 0x81C081C0U, scale);
  };
  return {pair(0), pair(1), pair(2), pair(3)};
}

/// A lane has half of every other box. Those of the odd boxes take their two groups in reverse, to miss the others'
/// banks.
template <>
__device__ __forceinline__ void store_part<CacheEncoding::kV41Fp4>(const RecordPart& part, uint32_t stage, int term) {
  const int quarter = record_quarter();
  const bool odd_box = quarter >= 2;
  const uint32_t first = swizzled(stage + (odd_box ? kBoxBytes : 0), term, quarter % 2 * 4 + (odd_box ? 2 : 0));
  const uint32_t scale_bytes = 0x22 * quarter + (odd_box ? 0x01 : 0x10);
#pragma unroll
  for (int i = 0; i < kValueBoxes / 2; ++i) {
    const uint4& all_scales = part.extra[i / 2];
    const float2 scales = cuda::unpack_e4m3_pair(static_cast<uint16_t>(
        cuda::permute_bytes(word_of(all_scales, i % 2 * 2), word_of(all_scales, i % 2 * 2 + 1), scale_bytes)));
#pragma unroll
    for (int piece = 0; piece < 4; ++piece) {
      const float scale = (piece < 2 ? scales.x : scales.y) * (0x1p126F / (1 << kFp4Shortfall));
      const uint32_t codes = odd_box ? word_of(part.codes[i], piece ^ 2) : word_of(part.codes[i], piece);
      cuda::store_shared((first ^ 16 * piece) + 2 * i * kBoxBytes,
                         decode_e2m1(codes, cuda::pack_pair<DType::kBFloat16>(scale, scale)));
    }
  }
}

}  // namespace narrows::mla_sm90
