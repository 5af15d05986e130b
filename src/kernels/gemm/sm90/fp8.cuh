// E4M3 × E4M3. The tensor cores keep too few bits for a long sum, so each slice's partial sums are folded into float32
// totals, which is also where block scales apply. The loops differ in how they keep the tensor cores busy meanwhile.
#pragma once

#include "cuda/named_barrier.cuh"
#include "cuda/registers.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "kernels/gemm/sm90/main_loop.cuh"

namespace narrows::sm90 {

/// Makes the two warpgroups alternate at the tensor cores during one tile. Left alone, they fall into step, and then
/// both fold while the tensor cores idle.
template <bool kEnforced>
class Turns {
 public:
  /// The second warpgroup opens by passing a turn, and the first closes by taking one.
  __device__ __forceinline__ explicit Turns(int warp) : second_(warp >= kConsumerWarps / 2) {
    if (second_) pass();
  }
  __device__ __forceinline__ ~Turns() {
    if (!second_) take();
  }

  __device__ __forceinline__ void take() const {
    if (!kEnforced) return;
    second_ ? cuda::named_barrier_sync<kSecondsTurn>(kConsumerThreads)
            : cuda::named_barrier_sync<kFirstsTurn>(kConsumerThreads);
  }
  __device__ __forceinline__ void pass() const {
    if (!kEnforced) return;
    second_ ? cuda::named_barrier_arrive<kFirstsTurn>(kConsumerThreads)
            : cuda::named_barrier_arrive<kSecondsTurn>(kConsumerThreads);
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

/// One batch: the products of a slice. Without `add`, they start from zero.
template <int kSums, class Operand>
__device__ __forceinline__ void multiply_slice(float (&partial)[kSums], Operand left, Operand right, bool add = false) {
  cuda::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kStepsPerSlice; ++step) cuda::wgmma(partial, left, right, step, add || step > 0);
  cuda::wgmma_commit();
}

/// The loop of both FP8 kinds that folds every slice. `Fold` is made for each tile, and has:
/// - `prepare(slice, scales)`, which reads whatever it needs of the stage while the tensor cores run;
/// - `fold(first, partial, sums)`, which adds a part's partial sums to the totals from `first` on.
///
/// One warpgroup's products last little longer than the other's fold, so all else happens while its own products run.
template <Variant kVariant, class Fold>
struct Fp8Multiplier {
  using Sum = float;

  static __device__ __forceinline__ void add_slices(const Block<kVariant>& block, StageReader<kVariant>& reader,
                                                    const Tile& tile, float (&sums)[kVariant.width / 2]) {
    constexpr int kParts = kFp8Parts<kVariant>;
    constexpr int kSums = kFp8PartSums<kVariant>;
    // Narrow tiles wait for memory, and so should free a stage before they wait for the next.
    constexpr bool kWaitsAhead = kVariant.width > 80;
    constexpr int kUnrolled = kVariant.tokens_left && kWaitsAhead         ? 4
                              : kVariant.width <= 80 && !kVariant.grouped ? 2
                                                                          : 1;
    Fold fold(block, tile);
    StageCursor cursor(block, reader);
    float partial[kSums] = {};
    if (kWaitsAhead) cursor.wait();
#pragma unroll(kUnrolled)
    for (int left = tile.last_slice - tile.first_slice; left > 0; --left) {
      const int stage = cursor.stage();
      if (!kWaitsAhead) cursor.wait();
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        cuda::fence_operand(partial);
        multiply_slice(partial, cursor.left(), cursor.right(part * 2 * kSums));
        if (part == 0) fold.prepare(tile.last_slice - left, cursor.scales());
        if (part == kParts - 1) {
          cursor.advance();
          if (kWaitsAhead && left > 1) cursor.wait();
        }
        cuda::wgmma_wait<0>();
        cuda::fence_operand(partial);
        if (part == kParts - 1) reader.release(stage);
        fold.fold(part * kSums, partial, sums);
      }
    }
  }
};

/// Scales for whole rows wait for the epilogue.
template <Variant kVariant>
struct PlainFold {
  __device__ PlainFold(const Block<kVariant>&, const Tile&) {}
  __device__ void prepare(int, const float*) {}

  template <int kSums>
  __device__ __forceinline__ void fold(int first, const float (&partial)[kSums], float* sums) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[first + i] += partial[i];
  }
};

/// Folds once in two slices, which leaves a warpgroup time enough to fold without the tensor cores ever waiting. With
/// two parts, their pairs of slices are staggered, so that a stage is held for two turns only.
template <Variant kVariant>
class PairsOfSlices {
 public:
  __device__ __forceinline__ PairsOfSlices(const Block<kVariant>& block, StageReader<kVariant>& reader,
                                           const Tile& tile, float (&partial)[kFp8PartSums<kVariant>])
      : reader_(reader), turns_(block.warp), left_(tile.last_slice - tile.first_slice), partial_(partial) {}

  __device__ __forceinline__ void add_to(float* sums) {
    if constexpr (kFp8Parts<kVariant> == 1) {
#pragma unroll 1
      while (left_ > 0) {
        acquire();
        left_ > 0 ? add_part<2>(0, sums) : add_part<1>(0, sums);
      }
    } else {
      acquire();
#pragma unroll 1
      for (bool opens = true;; opens = false) {
        opens ? add_part<1>(1, sums) : add_part<2>(1, sums);
        if (left_ == 0) {
          add_part<1>(0, sums);
          break;
        }
        add_part<2>(0, sums);
        if (left_ == 0) {
          add_part<1>(1, sums);
          break;
        }
      }
      reader_.release(stage_);
    }
  }

 private:
  static constexpr int kSums = kFp8PartSums<kVariant>;

  __device__ __forceinline__ void acquire() {
    --left_;
    stage_ = reader_.acquire();
  }

  /// One turn: a part of kSlices slices, from the present one on. The last of them is then the present one.
  template <int kSlices>
  __device__ __forceinline__ void add_part(int part, float* sums) {
    const int first_stage = stage_;
    turns_.take();
    cuda::fence_operand(partial_);
    multiply_slice(partial_, reader_.left(stage_), reader_.right(stage_, part * 2 * kSums));
    if constexpr (kSlices == 2) {
      acquire();
      multiply_slice(partial_, reader_.left(stage_), reader_.right(stage_, part * 2 * kSums), true);
    }
    turns_.pass();
    if constexpr (kSlices == 2) {
      cuda::wgmma_wait<1>();
      reader_.release(first_stage);
    }
    cuda::wgmma_wait<0>();
    cuda::fence_operand(partial_);
    if constexpr (kFp8Parts<kVariant> == 1) reader_.release(stage_);
    auto& own = reinterpret_cast<float(&)[kSums]>(sums[part * kSums]);
#pragma unroll
    for (int i = 0; i < kSums; ++i) own[i] += partial_[i];
    cuda::fence_operand(own);
  }

  StageReader<kVariant>& reader_;
  Turns<(kVariant.width > 64)> turns_;
  int left_;  // Slices yet to be acquired.
  int stage_ = 0;
  float (&partial_)[kSums];
};

template <Variant kVariant>
requires(kVariant.kind == GemmKind::kFp8) struct Multiplier<kVariant> {
  using Sum = float;

  static __device__ __forceinline__ void add_slices(const Block<kVariant>& block, StageReader<kVariant>& reader,
                                                    const Tile& tile, float (&sums)[kVariant.width / 2]) {
    // Two slices of positive products lose 2e-3 of their sum, which only bfloat16's own rounding equals.
    if constexpr (kVariant.tokens_left) {
      float partial[kFp8PartSums<kVariant>] = {};
      if (block.params().out_dtype == DType::kBFloat16) return PairsOfSlices(block, reader, tile, partial).add_to(sums);
    }
    Fp8Multiplier<kVariant, PlainFold<kVariant>>::add_slices(block, reader, tile, sums);
  }
};

}  // namespace narrows::sm90
