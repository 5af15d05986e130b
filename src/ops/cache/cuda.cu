// read_cache on the GPU.
#include "cuda/for_each.cuh"
#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "kernels/norm_rope_store/cuda/fragment.cuh"
#include "ops/cache/reference.h"

namespace narrows {

template void cuda::launch_for_each(void*, int64_t, const ReferenceRead&);

namespace cuda {
namespace {

constexpr int kThreads = 256;
/// The threads of a row. Each takes every sixteenth vector of eight columns, so that their stores coalesce.
constexpr int kRowThreads = 16;
constexpr int kVectorStride = kRowThreads * kVector;
constexpr int kInFlight = 4;
/// About as many CTAs as start before the previous kernel ends.
constexpr int kEarlyCtas = 128;

struct ReadArgs {
  ReadParams params;
  FastDivmod group_size;
};

/// A KV cache's codes are aligned to 4 bytes. Index keys may have any alignment.
template <CacheEncoding kEncoding>
__device__ __forceinline__ uint64_t load_codes(const uint8_t* from, CodeType type) {
  const auto word = [from](int i) -> uint64_t {
    if constexpr (kEncoding == CacheEncoding::kPlain) return load_words<uint32_t>(from + 4 * i);
    return reinterpret_cast<const uint32_t*>(from)[i];
  };
  return codes_per_byte(type) == 1 ? word(0) | word(1) << 32 : word(0);
}

template <CodeType kCode>
__device__ __forceinline__ Vec8 decode_vector(uint64_t codes) {
  Vec8 values;
#pragma unroll
  for (int i = 0; i < kVector / 2; ++i) {
    values.set_pair(i, decode_pair<kCode>(static_cast<CodeVector<kCode>>(codes), i));
  }
  return values;
}

__device__ __forceinline__ Vec8 decode_vector(CodeType type, uint64_t codes) {
  if (type == CodeType::kInt8) return decode_vector<CodeType::kInt8>(codes);
  if (type == CodeType::kHiFloat8) return decode_vector<CodeType::kHiFloat8>(codes);
  return type == CodeType::kMxFp4 ? decode_vector<CodeType::kMxFp4>(codes) : decode_vector<CodeType::kFp8>(codes);
}

/// Runs before pdl_wait, since slots are usually computed before the first layer. If the previous kernel is still
/// writing them, the prefetch is merely wasted.
__device__ __forceinline__ void prefetch_row(const Slots& slots, const RowFormat& format, int columns, int row) {
  const int slot = __ldcv(RawSlot::address(slots, row));
  const int column = threadIdx.x % kRowThreads * (columns / kRowThreads);
  if (!slots.contains(slot)) return;
  const RowCoord coord = slots.locate(slot);
  prefetch_to_l2(column < format.coded ? format.codes.at(coord) + format.code_offset(column)
                                       : format.floats.at(coord) + format.float_offset(column));
  if (column == 0 && format.coded > 0) prefetch_to_l2(format.scales.at(coord));
}

/// kBytes is the size of an output element. Branching on the format takes more instructions than decoding it, so each
/// KV-cache encoding has its own instantiation.
template <int kBytes, CacheEncoding kEncoding>
__global__ void __launch_bounds__(kThreads) read_cache_kernel(const __grid_constant__ ReadArgs args) {
  struct alignas(16) Floats {
    uint32_t words[kVector * kBytes / 4];
  };
  pdl_launch_dependents();
  const ReadParams& params = args.params;
  RowFormat format = params.format;
  format.tile_stride = RowFormat::kTileBytes;
  constexpr bool kIsKnown = kEncoding != CacheEncoding::kPlain;
  if constexpr (kIsKnown) for_each_encoding_field(format, kEncoding, SetField());
  const int columns = kIsKnown ? cache_record(kEncoding).dims : static_cast<int>(params.columns);
  const int coded = kBytes == 4 ? 0 : static_cast<int>(format.coded);
  const int row = blockIdx.x * (kThreads / kRowThreads) + threadIdx.x / kRowThreads;
  const int first_column = threadIdx.x % kRowThreads * kVector;
  if (row < params.rows && blockIdx.x < kEarlyCtas) prefetch_row(params.slots, format, columns, row);
  pdl_wait();
  if (row >= params.rows) return;

  uint8_t* out = params.out + int64_t{row} * columns * kBytes;
  const int64_t slot = params.slots[row];
  const bool in_cache = params.slots.contains(slot);
  const RowCoord coord = params.slots.locate(in_cache ? slot : 0);
  for (int first = first_column; in_cache && first < coded; first += kInFlight * kVectorStride) {
    uint64_t codes[kInFlight];
    float scales[kInFlight];
    const auto column = [&](int i) { return first + i * kVectorStride < coded ? first + i * kVectorStride : first; };
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      codes[i] = load_codes<kEncoding>(format.codes.at(coord) + format.code_offset(column(i)), format.rule.type);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int group = kIsKnown ? column(i) / static_cast<int>(format.group_size) : args.group_size.divide(column(i));
      scales[i] = format.read_scale(coord, group);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kVectorStride >= coded) break;
      Vec8 values = decode_vector(format.rule.type, codes[i]);
      values.update([&](float code, int) { return code * scales[i]; });
      values.store<DType::kBFloat16>(out + column(i) * kBytes);
    }
  }
  for (int column = first_column + (in_cache ? coded : 0); column < columns; column += kVectorStride) {
    store_words(out + column * kBytes,
                in_cache ? load_words<Floats>(format.floats.at(coord) + (column - coded) * kBytes) : Floats{});
  }
}

auto choose_read_kernel(const RowFormat& format) {
  using enum CacheEncoding;
  if (format.float_dtype == DType::kFloat32) return read_cache_kernel<4, kPlain>;
  if (format.cache == kV32Fp8) return read_cache_kernel<2, kV32Fp8>;
  if (format.cache == kV4Fp8) return read_cache_kernel<2, kV4Fp8>;
  if (format.cache == kV41Fp8) return read_cache_kernel<2, kV41Fp8>;
  return format.cache == kV41Fp4 ? read_cache_kernel<2, kV41Fp4> : read_cache_kernel<2, kPlain>;
}

}  // namespace
}  // namespace cuda

void read_cache_cuda(const DeviceCall& call, const ReadParams& params) {
  const int64_t ctas = ceil_div(params.rows, cuda::kThreads / cuda::kRowThreads);
  cuda::launch(cuda::choose_read_kernel(params.format), {.blocks = ctas, .threads = cuda::kThreads, .blocks_per_sm = 8},
               call.stream(), cuda::ReadArgs{params, FastDivmod(static_cast<int>(params.format.group_size))});
}

}  // namespace narrows
