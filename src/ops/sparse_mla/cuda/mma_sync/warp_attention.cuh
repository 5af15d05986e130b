// One warp's part of the attention: a box of Q and of the output for every head of the block, in registers, and the
// softmax of an eighth of the heads.
//
// A and B are swapped: Sᵀ = K · Qᵀ and Oᵀ += Vᵀ · Pᵀ, with a group of heads as N. Lane 4r + q then holds the heads 2q
// and 2q + 1 of each group.
#pragma once

#include "cuda/mma_sync_k8.cuh"
#include "ops/sparse_mla/cuda/mma_sync/operands.cuh"
#include "ops/sparse_mla/cuda/softmax.cuh"

namespace narrows::mla::mma_sync {

template <DType kType, Variant kVariant>
class WarpAttention {
  static constexpr int kTokens = kVariant.step_tokens();
  static constexpr int kTokenGroups = kTokens / 16;
  static constexpr int kFragments = kVariant.fragments();

  // In the softmax, a thread has consecutive tokens of one head.
  static constexpr int kLanesPerHead = kThreads / kVariant.heads;
  static constexpr bool kHasIdleLanes = kLanesPerHead > kTokens;
  static constexpr int kOwnTokens = kHasIdleLanes ? 1 : kTokens / kLanesPerHead;

  using Shared = SharedStorage<kVariant>;

 public:
  static constexpr int kHeadGroups = kVariant.heads / 8;

  __device__ __forceinline__ WarpAttention(const SparseMlaParams& params, Shared& shared)
      : params_(params), shared_(shared) {}

  __device__ __forceinline__ bool has_rope() const { return params_.problem.dims > kMlaValueDims; }

  __device__ __forceinline__ void load_keys(KvOperands<kTokens>& keys, const StageLayout& layout,
                                            const uint8_t* stage) const {
    if constexpr (kVariant.quantized) {
      keys.dequantize_keys(layout, stage, has_rope(), mma_sync::thread_index<true>());
    } else {
      keys.load_swizzled_keys(stage, has_rope());
    }
  }

  /// Heads past the row's last repeat it, and their results are not stored.
  __device__ __forceinline__ void load_q(const WorkItem& item) {
    uint4 loaded[kHeadGroups][2];
#pragma unroll
    for (int group = 0; group < kHeadGroups; ++group) {
      const int head = min(item.first_head + 8 * group + lane_index() / 4, params_.problem.heads - 1);
      const auto* box = reinterpret_cast<const uint4*>(params_.q.at(item.row, head) + warp_index() * kBoxDims);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        loaded[group][half] =
            __ldg(box + (kVariant.quantized ? lane_index() % 4 * 2 + half : lane_index() % 4 + 4 * half));
      }
      const uint16_t* rope = params_.q_rope.at(item.row, head) + first_rope_dim(thread_index());
      if constexpr (Shared::kHoldsRope) {
        if (has_rope()) cuda::cp_async_4(cuda::shared_address(&q_rope(group)), rope);
      } else {
        q_rope_[group] = has_rope() ? __ldg(reinterpret_cast<const uint32_t*>(rope)) : 0;
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kHeadGroups; ++i) {
      const uint4& words = loaded[i / 2][i % 2];
      uint32_t pairs[] = {words.x, words.y, words.z, words.w};
      if constexpr (!kVariant.quantized) cuda::transpose_in_quad(pairs, lane_index());
#pragma unroll
      for (int j = 0; j < 4; ++j) q_[i / 2][i % 2 * 2 + j / 2][j % 2] = pairs[j];
    }
  }

  /// Leaves the warp's partial scores in shared memory.
  __device__ __forceinline__ void multiply_qk(const KvOperands<kTokens>& keys, bool with_rope) const {
    // Enough independent accumulators to keep the tensor cores busy, but few enough for the registers.
    constexpr int kAtOnce = kVariant.heads == 32 ? 4 : kFragments == 1 ? 1 : 2;
    const int first_score = lane_index() % 4 * kTokens + lane_index() / 4 + swizzle(lane_index() % 4);
#pragma unroll
    for (int first = 0; first < kFragments; first += kAtOnce) {
      float scores[kAtOnce][4] = {};
#pragma unroll
      for (int k = 0; k < kBoxMmas; ++k) {
#pragma unroll
        for (int i = first; i < first + kAtOnce; ++i) {
          cuda::mma_m16n8k16<kType>(scores[i - first], keys.box[i % kTokenGroups][k], q_[i / kTokenGroups][k]);
        }
      }
#pragma unroll
      for (int i = first; i < first + kAtOnce; ++i) {
        float* own = scores[i - first];
        if (with_rope) cuda::mma_m16n8k8<kType>(own, keys.rope[i % kTokenGroups], q_rope(i / kTokenGroups));
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int row = i / kTokenGroups * 8 + j % 2 * 4;
          const int token = i % kTokenGroups * 16 + j / 2 * 8;
          shared_.scores[warp_index()][row * kTokens + (first_score ^ token)] = own[j];
        }
      }
    }
  }

  /// Sums all warps' partial scores of this thread's head and tokens, and stores the probabilities of the step's first
  /// `tokens`. Returns whether the accumulators need rescaling.
  __device__ __forceinline__ bool softmax(TileScale scale, int tokens, int buffer) {
    const uint32_t thread = thread_index();
    const int row = thread / kLanesPerHead;
    const int place = thread % kLanesPerHead * kOwnTokens;
    const int token = place ^ swizzle(row);
    const auto partial = [&](int warp) {
      return *reinterpret_cast<const Vector<float>*>(shared_.scores[warp] + row * kTokens + place % kTokens);
    };
    Vector<float> scores = partial(0);
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) {
      const Vector<float> terms = partial(warp);
#pragma unroll
      for (int i = 0; i < kOwnTokens; ++i) scores.at[i] += terms.at[i];
    }
    float step_max;
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      if (token + i >= tokens || (kHasIdleLanes && place >= kTokens)) scores.at[i] = -INFINITY;
      step_max = i == 0 ? scores.at[i] : fmaxf(step_max, scores.at[i]);
    }
    step_max *= scale.logit;
    const bool moves = __any_sync(kFullMask, softmax_.needs_rescale(step_max));
    float factor = 1;
    if (moves) {
#pragma unroll
      for (int bit = 1; bit < kLanesPerHead; bit *= 2)
        step_max = fmaxf(step_max, __shfl_xor_sync(kFullMask, step_max, bit));
      factor = softmax_.update_max(step_max);
    }
    if (place == 0) shared_.factors[head_of(row)] = factor;
    uint32_t pairs[(kOwnTokens + 1) / 2];
#pragma unroll
    for (int i = 0; i < kOwnTokens; i += 2) {
      const float low = softmax_.probability(scores.at[i], scale);
      pairs[i / 2] = cuda::pack_pair<kType>(
          low, kOwnTokens == 1 ? 0 : softmax_.probability(scores.at[(i + 1) % kOwnTokens], scale));
    }
    uint16_t* to = shared_.probs[buffer][head_of(row)] + token;
    if constexpr (kOwnTokens == 1) {
      if (!kHasIdleLanes || place < kTokens) *to = static_cast<uint16_t>(pairs[0]);
    } else if constexpr (kOwnTokens == 2) {
      *reinterpret_cast<uint32_t*>(to) = pairs[0];
    } else {
      *reinterpret_cast<uint2*>(to) = {pairs[0], pairs[1]};
    }
    return moves;
  }

  __device__ __forceinline__ void scale_accumulators() {
#pragma unroll
    for (int group = 0; group < kHeadGroups; ++group) {
      const float2 factors = reinterpret_cast<const float2*>(shared_.factors)[4 * group + lane_index() % 4];
#pragma unroll
      for (auto& acc : acc_[group]) acc[0] *= factors.x, acc[1] *= factors.y, acc[2] *= factors.x, acc[3] *= factors.y;
    }
  }

  /// One ldmatrix loads the probabilities of two fragments.
  __device__ __forceinline__ void multiply_pv(const KvOperands<kTokens>& values, int buffer) {
    const int lane = lane_index();
    const int second = kFragments == 1 ? 0 : lane / 16;
    const uint32_t own = cuda::shared_address(shared_.probs[buffer][second / kTokenGroups * 8 + lane % 8] +
                                              second % kTokenGroups * 16 + lane / 8 % 2 * 8);
#pragma unroll
    for (int first = 0; first < kFragments; first += 2) {
      uint32_t probs[4];
      cuda::ldmatrix_x4(probs, own + first / kTokenGroups * 8 * sizeof(shared_.probs[0][0]));
#pragma unroll
      for (int i = first; i < first + 2 && i < kFragments; ++i) {
#pragma unroll
        for (int m = 0; m < kBoxMmas; ++m) {
          cuda::mma_m16n8k16<kType>(acc_[i / kTokenGroups][m], values.box[i % kTokenGroups][m],
                                    probs + 2 * (i - first));
        }
      }
    }
  }

  /// Leaves the factors that normalize this warp's heads in shared memory, and calls store(head, lse) for each.
  template <class Store>
  __device__ __forceinline__ void finalize(Store store) {
    softmax_.row_sum = cuda::sum_in_lanes<kLanesPerHead>(softmax_.row_sum);
    const uint32_t thread = mma_sync::thread_index<true>();
    if (thread % kLanesPerHead != 0) return;
    const int head = head_of(thread / kLanesPerHead);
    const OnlineSoftmax::Result result = softmax_.finalize(shared_.sinks[head]);
    shared_.factors[head] = result.normalize;
    store(head, result.lse);
  }

  /// Calls store(head, dimension, four results). They pass through the warp's part of `memory`, so that 16 lanes cover
  /// one head's box.
  template <class Store>
  __device__ __forceinline__ void for_each_result(float* memory, Store store) const {
    const int lane = mma_sync::lane_index<true>(), warp = mma_sync::warp_index<true>();
    float* rows = memory + warp * 8 * kEpilogueRowFloats;
    const int vector = lane % 16;
    const int low = kVariant.quantized ? vector % 4 * 16 + vector / 4 * 2 : 4 * vector;
    const int high = low + (kVariant.quantized ? 8 : 2);
#pragma unroll
    for (int group = 0; group < kHeadGroups; ++group) {
#pragma unroll
      for (int i = 0; i < 4 * kBoxMmas; ++i) {
        rows[(lane % 4 * 2 + i % 2) * kEpilogueRowFloats + i / 2 * 8 + lane / 4] = acc_[group][i / 4][i % 4];
      }
      __syncwarp();
#pragma unroll
      for (int first = 0; first < 8; first += 2) {
        const int head = first + lane / 16;
        const float2 a = *reinterpret_cast<const float2*>(rows + head * kEpilogueRowFloats + low);
        const float2 b = *reinterpret_cast<const float2*>(rows + head * kEpilogueRowFloats + high);
        store(8 * group + head, warp * kBoxDims + 4 * vector, float4{a.x, a.y, b.x, b.y});
      }
      __syncwarp();
    }
  }

 private:
  __device__ __forceinline__ static uint32_t thread_index() {
    return mma_sync::thread_index<kVariant.is_short_of_registers()>();
  }
  __device__ __forceinline__ static int lane_index() {
    return mma_sync::lane_index<kVariant.is_short_of_registers()>();
  }
  __device__ __forceinline__ static int warp_index() {
    return mma_sync::warp_index<kVariant.is_short_of_registers()>();
  }

  template <class Element>
  struct alignas(kOwnTokens * sizeof(Element)) Vector {
    Element at[kOwnTokens];
  };

  /// The scores have a row for each head: those of a group's even heads, and then those of its odd ones. In it a token
  /// lies at its index XOR the row's swizzle. So neither an MMA's stores nor the softmax's loads have bank conflicts.
  __device__ __forceinline__ static int head_of(int row) { return (row & ~7) + (row & 3) * 2 + (row >> 2 & 1); }
  __device__ __forceinline__ static int swizzle(int row) { return (kTokens == 16 ? row >> 1 & 1 : row & 3) * 8; }

  __device__ __forceinline__ const uint32_t& q_rope(int group) const {
    return Shared::kHoldsRope ? shared_.q_rope[group * kThreads + thread_index()] : q_rope_[group];
  }

  const SparseMlaParams& params_;
  Shared& shared_;
  uint32_t q_[kHeadGroups][kBoxMmas][2];
  uint32_t q_rope_[kHeadGroups];
  float acc_[kHeadGroups][kBoxMmas][4] = {};
  OnlineSoftmax softmax_;
};

}  // namespace narrows::mla::mma_sync
