// The last kernel of mla_preprocess: each head's query times its key rows, and the rotation of the rest of the query.
//
// A block keeps the weights of one head's columns in shared memory, and walks through tiles of tokens. It fetches them
// before the query projection has finished. Each of its warpgroups multiplies 128 columns. Two more warps help with the
// rotation if that is one step for them. Otherwise all threads rotate first, while the operands are on their way: among
// the stores of the product, each step would take microseconds.
#include <algorithm>

#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/named_barrier.cuh"
#include "cuda/registers.cuh"
#include "cuda/shared_memory.cuh"
#include "cuda/sm90/mbarrier.cuh"
#include "cuda/sm90/tma.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/sm90/wgmma_f16.cuh"
#include "cuda/warp.cuh"
#include "kernels/norm_rope_store/piece.cuh"
#include "ops/mla_preprocess/product.h"

namespace narrows {
namespace sm90 {
namespace {

constexpr int kTileTokens = cuda::kWgmmaM;
constexpr int kGroupColumns = 128;
constexpr int kMaxGroups = 2;
constexpr int kHelperThreads = 2 * cuda::kWarpSize;
constexpr int kMaxStages = 2;
/// A box is this much of the depth k.
constexpr int kBoxDepth = cuda::kSwizzleBytes / 2;
constexpr int kMaxDepth = 6 * kBoxDepth;
constexpr int kWeightBoxBytes = kGroupColumns * cuda::kSwizzleBytes;

struct AbsorbWork {
  CUtensorMap weights;
  CUtensorMap tokens;
  FloatProduct product;
  RowJob rotation;
  int groups;  // Warpgroups in a block.
  bool has_helpers;
  int boxes;
  /// With few tokens a box has fewer rows than WGMMA reads. What follows it gives results that nobody stores.
  int token_box_bytes;
  int stages;
  /// The blocks are numbered by head, then by share of the tiles, then by slice of the columns.
  FastDivmod slices;
  FastDivmod shares;
  FastDivmod eights;  // Of pairs in a head's rotary part.

  /// Shared memory holds the stages of tokens, then the weights, and then a barrier for each stage and for the weights.
  [[nodiscard]] NARROWS_INLINE int stage_bytes() const { return boxes * token_box_bytes; }
  [[nodiscard]] NARROWS_INLINE int weight_bytes() const { return groups * boxes * kWeightBoxBytes; }
  [[nodiscard]] NARROWS_INLINE int barrier_offset() const { return stages * stage_bytes() + weight_bytes(); }
  [[nodiscard]] int shared_bytes() const { return barrier_offset() + (kMaxStages + 1) * cuda::Mbarrier::kBytes; }
};

template <DType kType>
class AbsorbBlock {
 public:
  __device__ __forceinline__ AbsorbBlock(const AbsorbWork& work, uint32_t memory)
      : work_(work), product_(work.product), memory_(memory), full_{memory + work.barrier_offset()} {
    const int head_share = work.slices.divide(blockIdx.x);
    slice_ = blockIdx.x - head_share * work.slices.value();
    head_ = work.shares.divide(head_share);
    share_ = head_share - head_ * work.shares.value();
  }

  __device__ __forceinline__ void run() const {
    if (threadIdx.x == 0) start_loading_weights();
    __syncthreads();
    const int group = __shfl_sync(cuda::kFullMask, threadIdx.x / cuda::kWarpgroupSize, 0);
    const float reciprocal = product_.out_scales == nullptr ? 0 : 1 / product_.out_scales[head_];
    cuda::pdl_wait();
    for (int index = 0; index < work_.stages; ++index) load_tile(share_ * kTileTokens + index * tile_step(), index);
    const bool helps = group == work_.groups;
    if (helps || !work_.has_helpers) {
      work_.rotation.rotation.cos.dtype == DType::kFloat32 ? rotate<DType::kFloat32>() : rotate<kType>();
    }
    if (!helps) multiply(group, reciprocal);
  }

 private:
  __device__ int tokens() const { return static_cast<int>(product_.tokens); }
  __device__ int tile_step() const { return work_.shares.value() * kTileTokens; }
  __device__ int first_column(int group) const { return (slice_ * work_.groups + group) * kGroupColumns; }
  __device__ uint32_t stage(int index) const { return memory_ + index * work_.stage_bytes(); }
  __device__ uint32_t weights(int group) const { return stage(work_.stages) + group * work_.boxes * kWeightBoxBytes; }

  __device__ __forceinline__ void start_loading_weights() const {
    for (int barrier = 0; barrier <= kMaxStages; ++barrier) full_[barrier].init(1);
    cuda::fence_barrier_init();
    cuda::prefetch_tensor_map(&work_.tokens);
    full_[kMaxStages].arrive_and_expect_tx(work_.weight_bytes());
    const cuda::CacheHint reuse =
        work_.shares.value() == 1 ? cuda::CacheHint::kEvictFirst : cuda::CacheHint::kEvictNormal;
    for (int group = 0; group < work_.groups; ++group) {
      const int row = head_ * static_cast<int>(product_.n) + first_column(group);
      for (int box = 0; box < work_.boxes; ++box) {
        cuda::tma_load(weights(group) + box * kWeightBoxBytes, {&work_.weights, row, box * kBoxDepth},
                       full_[kMaxStages], reuse);
      }
    }
  }

  __device__ __forceinline__ void load_tile(int64_t token, int index) const {
    if (threadIdx.x != 0 || token >= tokens()) return;
    full_[index].arrive_and_expect_tx(work_.stage_bytes());
    for (int box = 0; box < work_.boxes; ++box) {
      const int column = head_ * static_cast<int>(product_.x_width) + box * kBoxDepth;
      cuda::tma_load(stage(index) + box * work_.token_box_bytes, {&work_.tokens, static_cast<int>(token), column},
                     full_[index], cuda::CacheHint::kEvictNormal);
    }
  }

  __device__ __forceinline__ void multiply(int group, float reciprocal) const {
    full_[kMaxStages].wait(0);
    cuda::PipelineState ring;
    for (int64_t token = share_ * kTileTokens; token < tokens(); token += tile_step(), ring.advance(work_.stages)) {
      float sums[kGroupColumns / 2];
      full_[ring.index].wait(ring.phase);
      multiply_tile(sums, stage(ring.index), weights(group));
      const int64_t next = token + work_.stages * tile_step();
      if (next < tokens()) {
        cuda::named_barrier_sync<1>(work_.groups * cuda::kWarpgroupSize);
        load_tile(next, ring.index);
      }
      store_tile(sums, static_cast<int>(token), first_column(group), reciprocal);
    }
  }

  __device__ __forceinline__ void multiply_tile(float (&sums)[kGroupColumns / 2], uint32_t left, uint32_t right) const {
    __syncwarp();
#pragma unroll
    for (float& sum : sums) sum = 0;
    cuda::fence_operand(sums);
#pragma unroll 1
    for (int half_box = 0; half_box < static_cast<int>(product_.k) / (kBoxDepth / 2); ++half_box) {
      const cuda::SharedOperand a = {left + half_box / 2 * work_.token_box_bytes};
      const cuda::SharedOperand b = {right + half_box / 2 * kWeightBoxBytes};
      cuda::wgmma_fence();
      cuda::wgmma_f16<kType>(sums, a, b, half_box % 2 * 2, true);
      cuda::wgmma_f16<kType>(sums, a, b, half_box % 2 * 2 + 1, true);
      cuda::wgmma_commit();
    }
    cuda::wgmma_wait<0>();
    cuda::fence_operand(sums);
  }

  /// FloatLayout::kShuffledRows gives a thread eight neighbouring columns of each 32.
  __device__ __forceinline__ void store_tile(const float (&sums)[kGroupColumns / 2], int first_token, int first,
                                             float reciprocal) const {
    const int lane = threadIdx.x % cuda::kWarpSize;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = first_token + threadIdx.x % cuda::kWarpgroupSize / cuda::kWarpSize * 16 + half * 8 + lane / 4;
      const int64_t start = (token * product_.batches + head_) * product_.out_width + first + lane % 4 * cuda::kVector;
#pragma unroll
      for (int run = 0; run < kGroupColumns / 32; ++run) {
        if (token >= tokens() || first + run * 32 >= static_cast<int>(product_.n)) break;
        Eight values;
        values.update([&](float, int i) { return sums[16 * run + i / 2 * 4 + 2 * half + i % 2]; });
        store_eight(values, start + run * 32, reciprocal);
      }
    }
  }

  __device__ __forceinline__ void store_eight(Eight values, int64_t index, float reciprocal) const {
    auto* out = static_cast<uint8_t*>(product_.out);
    if (product_.out_scales == nullptr) return values.store<kType>(out + 2 * index);
    values.round_to<kType>();
    values.update([&](float value, int) { return value * reciprocal; });
    values.round_to<DType::kFloat16>();
    store_words(out + index, cuda::encode_vector<CodeType::kInt8, false>(values.at));
  }

  /// The blocks of a head share its tokens' pairs, eight at a time. With the tables' type known, no branch keeps the
  /// loads of a step from flying together.
  template <DType kTables>
  __device__ __forceinline__ void rotate() const {
    const int threads = work_.has_helpers ? kHelperThreads : blockDim.x;
    const int first = (share_ * work_.slices.value() + slice_) * threads + (threadIdx.x & (threads - 1));
    const int step = work_.shares.value() * work_.slices.value() * threads;
    Rotation rotation = work_.rotation.rotation;
    rotation.cos.dtype = kTables;
#pragma unroll 1
    for (int index = first; index < tokens() * work_.eights.value(); index += step) {
      const int token = work_.eights.divide(index);
      rotate_eight(rotation, token, (index - token * work_.eights.value()) * cuda::kVector);
    }
  }

  __device__ __forceinline__ void rotate_eight(const Rotation& rotation, int token, int pair) const {
    const RowJob& job = work_.rotation;
    const int half = static_cast<int>(job.columns) / 2;
    const Floats row = {job.row(token, head_).data, kType};
    const bool in_halves = rotation.pairing == Pairing::kHalves;
    const Eight low = Eight::load<kType>(row.from(in_halves ? pair : 2 * pair).data);
    const Eight high = Eight::load<kType>(row.from(in_halves ? half + pair : 2 * pair + cuda::kVector).data);
    const int64_t entry = token * rotation.stride + pair;
    const Angles angles[2] = {{rotation, entry}, {rotation, entry + rotation.second_entries}};
    const auto member = [&](int which, int i) {
      const int place = 2 * i + which;
      return in_halves ? (which == 0 ? low : high).at[i]
                       : (place < cuda::kVector ? low : high).at[place % cuda::kVector];
    };
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      Eight turned;
      turned.update(
          [&](float, int i) { return angles[which].turn(i, member(which, i), member(1 - which, i), which == 1); });
      turned.store<kType>(job.format.floats.at({token, head_}) + (which * half + pair) * 2);
    }
  }

  const AbsorbWork& work_;
  const FloatProduct& product_;
  uint32_t memory_;
  cuda::Mbarrier full_;
  int head_;
  int share_;
  int slice_;
};

template <DType kType>
__global__ void __maxnreg__(96) absorb_kernel(const __grid_constant__ AbsorbWork work) {
  extern __shared__ __align__(1024) uint8_t memory[];
  cuda::pdl_launch_dependents();
  AbsorbBlock<kType>(work, cuda::shared_address(memory)).run();
}

/// Aims at two blocks for each SM, all running at once.
AbsorbWork plan(const FloatProduct& product, const RowJob& rotation, int sm_count) {
  const int64_t room = 2 * sm_count;
  const int64_t tiles = ceil_div(product.tokens, kTileTokens);
  const int boxes = static_cast<int>(ceil_div(product.k, kBoxDepth));
  const bool crowded = product.batches * ceil_div(product.n, kGroupColumns) * tiles > room;
  const int groups = crowded && boxes <= 2 ? kMaxGroups : 1;
  const int64_t slices = ceil_div(product.n, groups * kGroupColumns);
  const int64_t shares = std::clamp<int64_t>(room / (product.batches * slices), 1, tiles);
  const int box_tokens = static_cast<int>(std::min<int64_t>(round_up(product.tokens, 8), kTileTokens));
  const int64_t eights = rotation.columns / 2 / cuda::kVector;
  const int64_t x_columns = product.batches * product.x_width;
  return {.weights = cuda::make_tensor_map({product.weights, 2, product.batches * product.n, product.k, 2 * product.k},
                                           kGroupColumns),
          .tokens = cuda::make_tensor_map({product.x, 2, product.tokens, x_columns, 2 * x_columns}, box_tokens),
          .product = product,
          .rotation = rotation,
          .groups = groups,
          .has_helpers = product.tokens * eights <= shares * slices * kHelperThreads,
          .boxes = boxes,
          .token_box_bytes = box_tokens * cuda::kSwizzleBytes,
          .stages = tiles > shares ? kMaxStages : 1,
          .slices = FastDivmod(static_cast<int>(slices)),
          .shares = FastDivmod(static_cast<int>(shares)),
          .eights = FastDivmod(static_cast<int>(eights))};
}

}  // namespace
}  // namespace sm90

bool sm90_can_absorb(const FloatProduct& product) {
  constexpr int64_t kMaxIndex = INT32_MAX / 2;
  return product.k <= sm90::kMaxDepth && product.batches * product.n <= kMaxIndex &&
         product.tokens * product.x_width <= kMaxIndex;
}

void absorb_sm90(const DeviceCall& call, const FloatProduct& product, const RowJob& rotation) {
  const sm90::AbsorbWork work = sm90::plan(product, rotation, call.gpu().sm_count);
  const cuda::LaunchConfig shape{
      .blocks = product.batches * work.shares.value() * work.slices.value(),
      .threads = work.groups * cuda::kWarpgroupSize + (work.has_helpers ? sm90::kHelperThreads : 0),
      .shared_bytes = work.shared_bytes(),
      .max_shared_carveout = true};
  cuda::launch(
      product.dtype == DType::kBFloat16 ? sm90::absorb_kernel<DType::kBFloat16> : sm90::absorb_kernel<DType::kFloat16>,
      shape, call.stream(), work);
}

}  // namespace narrows
