#include "cuda/for_each.cuh"
#include "device/rows/piece.cuh"
#include "ops/cache/read.h"

namespace narrows {

template void cuda::launch_for_each(void*, int64_t, const ReferenceRead&);

namespace sm90 {
namespace {

constexpr int kThreads = 256;

struct ReadWork {
  ReadParams params;
  int pieces;
  Divisor pieces_per_row;
  Divisor group_size;
};

/// A piece's codes, in the first words.
__device__ __forceinline__ uint4 load_codes(const uint8_t* from, CodeType type) {
  if (codes_per_byte(type) == 1) return load_words<uint4>(from);
  const auto words = load_words<uint2>(from);
  return {words.x, words.y, 0, 0};
}

template <CodeType kCode>
__device__ __forceinline__ Piece decode_piece(const uint4& words) {
  PieceCodes<kCode> codes;
  memcpy(&codes, &words, sizeof(codes));
  constexpr int kPairs = cuda::kVector / 2;
  Piece piece;
#pragma unroll
  for (int i = 0; i < 2 * kPairs; ++i)
    piece.set_pair(i, cuda::decode_pair<kCode>(codes.vectors[i / kPairs], i % kPairs));
  return piece;
}

__device__ __forceinline__ Piece decode_piece(CodeType type, const uint4& words) {
  if (type == CodeType::kInt8) return decode_piece<CodeType::kInt8>(words);
  if (type == CodeType::kHiFloat8) return decode_piece<CodeType::kHiFloat8>(words);
  return type == CodeType::kMxFp4 ? decode_piece<CodeType::kMxFp4>(words) : decode_piece<CodeType::kFp8>(words);
}

/// A thread for each piece of the result. kBytes is the size of its elements.
template <int kBytes>
__global__ void __launch_bounds__(kThreads) read_kernel(const __grid_constant__ ReadWork work) {
  struct alignas(16) Words {
    uint32_t words[RowJob::kPiece * kBytes / 4];
  };
  cuda::release_next_kernel();
  const ReadParams& params = work.params;
  const RowFormat& format = params.format;
  const int index = blockIdx.x * kThreads + threadIdx.x;
  const int row = work.pieces_per_row.divide(index);
  const int column = (index - row * work.pieces_per_row.value()) * RowJob::kPiece;
  uint8_t* out = params.out + index * sizeof(Words);
  if (index < work.pieces && column == 0) prefetch_to_l2(PendingSlot::address(params.slots, row));
  cuda::wait_for_previous_kernel();
  if (index >= work.pieces) return;

  const int64_t slot = params.slots[row];
  if (!params.slots.holds(slot)) return store_words(out, Words{});
  const RowSite place = params.slots.locate(slot);
  if (kBytes == 4 || column >= format.coded) {
    return store_words(out, load_words<Words>(format.floats.at(place) + (column - format.coded) * kBytes));
  }
  // Only the decoding depends on the type, so that this load and the scale's fly together.
  const uint4 codes = load_codes(format.codes.at(place) + format.code_offset(column), format.rule.type);
  const float scale = format.read_scale(place, work.group_size.divide(column));
  Piece piece = decode_piece(format.rule.type, codes);
  piece.update([&](float code, int) { return code * scale; });
  piece.store<DType::kBFloat16>(out);
}

}  // namespace
}  // namespace sm90

void read_cache_sm90(const DeviceCall& call, const ReadParams& params) {
  const auto per_row = static_cast<int>(params.columns / RowJob::kPiece);
  const sm90::ReadWork work{params, static_cast<int>(params.rows) * per_row, Divisor(per_row),
                            Divisor(static_cast<int>(params.format.group_size))};
  const auto kernel = params.format.float_dtype == DType::kFloat32 ? sm90::read_kernel<4> : sm90::read_kernel<2>;
  cuda::launch(kernel, {.blocks = ceil_div(work.pieces, sm90::kThreads), .threads = sm90::kThreads, .blocks_per_sm = 8},
               call.stream(), work);
}

}  // namespace narrows
