#include "cuda/for_each.cuh"
#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "kernels/norm_rope_store/piece.cuh"
#include "ops/cache/read.h"

namespace narrows {

template void cuda::launch_for_each(void*, int64_t, const ReferenceRead&);

namespace sm90 {
namespace {

constexpr int kThreads = 256;
/// The threads of a row. Each takes every sixteenth vector of eight columns, so that their stores are contiguous.
constexpr int kRowThreads = 16;
constexpr int kVectorStride = kRowThreads * cuda::kVector;
constexpr int kInFlight = 4;
/// About as many as start before the previous kernel ends.
constexpr int kEarlyBlocks = 128;

struct ReadWork {
  ReadParams params;
  FastDivmod group_size;
};

/// An attention cache's codes start at multiples of 4 bytes, and index keys anywhere.
template <CacheEncoding kEncoding>
__device__ __forceinline__ uint64_t load_codes(const uint8_t* from, CodeType type) {
  const auto word = [from](int i) -> uint64_t {
    if constexpr (kEncoding == CacheEncoding::kPlain) return load_words<uint32_t>(from + 4 * i);
    return reinterpret_cast<const uint32_t*>(from)[i];
  };
  return codes_per_byte(type) == 1 ? word(0) | word(1) << 32 : word(0);
}

template <CodeType kCode>
__device__ __forceinline__ Eight decode_vector(uint64_t codes) {
  Eight values;
#pragma unroll
  for (int i = 0; i < cuda::kVector / 2; ++i) {
    values.set_pair(i, cuda::decode_pair<kCode>(static_cast<cuda::CodeVector<kCode>>(codes), i));
  }
  return values;
}

__device__ __forceinline__ Eight decode_vector(CodeType type, uint64_t codes) {
  if (type == CodeType::kInt8) return decode_vector<CodeType::kInt8>(codes);
  if (type == CodeType::kHiFloat8) return decode_vector<CodeType::kHiFloat8>(codes);
  return type == CodeType::kMxFp4 ? decode_vector<CodeType::kMxFp4>(codes) : decode_vector<CodeType::kFp8>(codes);
}

/// Slots are mostly made before the first layer. If the previous kernel is still writing them, this is a wrong guess.
__device__ __forceinline__ void prefetch_row(const Slots& slots, const RowFormat& format, int columns, int row) {
  const int slot = __ldcv(PendingSlot::address(slots, row));
  const int column = threadIdx.x % kRowThreads * (columns / kRowThreads);
  if (!slots.holds(slot)) return;
  const RowSite place = slots.locate(slot);
  cuda::prefetch_to_l2(column < format.coded ? format.codes.at(place) + format.code_offset(column)
                                             : format.floats.at(place) + format.float_offset(column));
  if (column == 0 && format.coded > 0) cuda::prefetch_to_l2(format.scales.at(place));
}

/// kBytes is the size of the result's elements. Asking about a format takes more instructions than decoding it, so the
/// attention caches have theirs compiled in.
template <int kBytes, CacheEncoding kEncoding>
__global__ void __launch_bounds__(kThreads) read_kernel(const __grid_constant__ ReadWork work) {
  struct alignas(16) Floats {
    uint32_t words[cuda::kVector * kBytes / 4];
  };
  cuda::pdl_launch_dependents();
  const ReadParams& params = work.params;
  RowFormat format = params.format;
  format.tile_stride = RowFormat::kTileBytes;
  constexpr bool kIsKnown = kEncoding != CacheEncoding::kPlain;
  if constexpr (kIsKnown) state_encoding(format, kEncoding, AssumeFact());
  const int columns = kIsKnown ? cache_record(kEncoding).dims : static_cast<int>(params.columns);
  const int coded = kBytes == 4 ? 0 : static_cast<int>(format.coded);
  const int row = blockIdx.x * (kThreads / kRowThreads) + threadIdx.x / kRowThreads;
  const int own = threadIdx.x % kRowThreads * cuda::kVector;
  if (row < params.rows && blockIdx.x < kEarlyBlocks) prefetch_row(params.slots, format, columns, row);
  cuda::pdl_wait();
  if (row >= params.rows) return;

  uint8_t* out = params.out + int64_t{row} * columns * kBytes;
  const int64_t slot = params.slots[row];
  const bool held = params.slots.holds(slot);
  const RowSite place = params.slots.locate(held ? slot : 0);
  for (int first = own; held && first < coded; first += kInFlight * kVectorStride) {
    uint64_t codes[kInFlight];
    float scales[kInFlight];
    const auto column = [&](int i) { return first + i * kVectorStride < coded ? first + i * kVectorStride : first; };
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      codes[i] = load_codes<kEncoding>(format.codes.at(place) + format.code_offset(column(i)), format.rule.type);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int group = kIsKnown ? column(i) / static_cast<int>(format.group_size) : work.group_size.divide(column(i));
      scales[i] = format.read_scale(place, group);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kVectorStride >= coded) break;
      Eight values = decode_vector(format.rule.type, codes[i]);
      values.update([&](float code, int) { return code * scales[i]; });
      values.store<DType::kBFloat16>(out + column(i) * kBytes);
    }
  }
  for (int column = own + (held ? coded : 0); column < columns; column += kVectorStride) {
    store_words(out + column * kBytes,
                held ? load_words<Floats>(format.floats.at(place) + (column - coded) * kBytes) : Floats{});
  }
}

auto choose_read_kernel(const RowFormat& format) {
  using enum CacheEncoding;
  if (format.float_dtype == DType::kFloat32) return read_kernel<4, kPlain>;
  if (format.cache == kV32Fp8) return read_kernel<2, kV32Fp8>;
  if (format.cache == kV4Fp8) return read_kernel<2, kV4Fp8>;
  if (format.cache == kV41Fp8) return read_kernel<2, kV41Fp8>;
  return format.cache == kV41Fp4 ? read_kernel<2, kV41Fp4> : read_kernel<2, kPlain>;
}

}  // namespace
}  // namespace sm90

void read_cache_sm90(const DeviceCall& call, const ReadParams& params) {
  const int64_t blocks = ceil_div(params.rows, sm90::kThreads / sm90::kRowThreads);
  cuda::launch(sm90::choose_read_kernel(params.format),
               {.blocks = blocks, .threads = sm90::kThreads, .blocks_per_sm = 8}, call.stream(),
               sm90::ReadWork{params, FastDivmod(static_cast<int>(params.format.group_size))});
}

}  // namespace narrows
