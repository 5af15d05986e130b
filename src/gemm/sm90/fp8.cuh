// E4M3 × E4M3. The tensor cores keep too few bits for a long sum, so each slice's partial sums are folded into float32
// totals, which is also where block scales apply. While one warpgroup folds, the other has the tensor cores.
#pragma once

#include "gemm/sm90/main_loop.cuh"

namespace narrows::sm90 {

/// Makes the two warpgroups alternate at the tensor cores during one tile. Left alone, they fall into step, and then
/// both fold while the tensor cores idle.
template <bool kEnforced>
class Turns {
 public:
  /// The second warpgroup opens by passing a turn, and keeps its last one.
  __device__ __forceinline__ explicit Turns(int warp) : second_(warp >= kConsumerWarps / 2) {
    if (second_) pass(false);
  }

  __device__ __forceinline__ void take() const {
    if (!kEnforced) return;
    second_ ? cuda::sync_named<kSecondsTurn>(kConsumerThreads) : cuda::sync_named<kFirstsTurn>(kConsumerThreads);
  }
  __device__ __forceinline__ void pass(bool last) const {
    if (!kEnforced || (last && second_)) return;
    second_ ? cuda::arrive_named<kFirstsTurn>(kConsumerThreads) : cuda::arrive_named<kSecondsTurn>(kConsumerThreads);
  }

 private:
  static constexpr int kFirstsTurn = 3;  // The epilogue has the named barriers 1 and 2.
  static constexpr int kSecondsTurn = 4;

  bool second_;
};

/// The widest tile has registers for only half of its partial sums at a time.
template <Variant kVariant>
inline constexpr int kFp8Parts = kVariant.width > 192 ? 2 : 1;
template <Variant kVariant>
inline constexpr int kFp8PartSums = kVariant.width / 2 / kFp8Parts<kVariant>;

/// The loop of both FP8 kinds. `Fold` is made for each tile, and has:
/// - `prepare(stage)`, which reads whatever it needs of shared memory before the tensor cores crowd it out;
/// - `overlap()`, for arithmetic while they run;
/// - `fold(slice, first, partial, sums)`, which adds a part's partial sums to the totals from `first` on.
template <Variant kVariant, class Fold>
struct Fp8Multiplier {
  using Sum = float;

  static __device__ __forceinline__ void add_slices(const Block<kVariant>& block, StageReader<kVariant>& reader,
                                                    const Tile& tile, float (&sums)[kVariant.width / 2]) {
    constexpr int kParts = kFp8Parts<kVariant>;
    constexpr int kSums = kFp8PartSums<kVariant>;
    // Narrow tiles wait for memory, not for the tensor cores.
    const Turns<(kVariant.width > 64)> turns(block.warp);
    Fold fold(block, tile);
    float partial[kSums] = {};
    for (int slice = tile.first_slice; slice < tile.last_slice; ++slice) {
      const int stage = reader.acquire();
      fold.prepare(stage);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        turns.take();
        cuda::pin(partial);
        cuda::begin_mma_batch();
#pragma unroll
        for (int step = 0; step < kStepsPerSlice; ++step) {
          cuda::mma(partial, reader.left(stage), reader.right(stage, part * 2 * kSums), step, step > 0);
        }
        cuda::end_mma_batch();
        turns.pass(slice == tile.last_slice - 1 && part == kParts - 1);
        fold.overlap();
        cuda::wait_for_mma<0>();
        cuda::pin(partial);
        if (part == kParts - 1) reader.release(stage);
        fold.fold(slice, part * kSums, partial, sums);
      }
    }
  }
};

/// Scales for whole rows wait for the epilogue.
template <Variant kVariant>
struct PlainFold {
  __device__ PlainFold(const Block<kVariant>&, const Tile&) {}
  __device__ void prepare(int) {}
  __device__ void overlap() {}

  __device__ __forceinline__ void fold(int, int first, const float* partial, float* sums) {
#pragma unroll
    for (int i = 0; i < kFp8PartSums<kVariant>; ++i) sums[first + i] += partial[i];
  }
};

template <Variant kVariant>
requires(kVariant.kind == GemmKind::kFp8) struct Multiplier<kVariant> : Fp8Multiplier<kVariant, PlainFold<kVariant>> {
};

}  // namespace narrows::sm90
