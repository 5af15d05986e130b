#include "ops/sparse_mla/cpu/microkernel.h"

#include <cfloat>
#include <cmath>

#include "cpu/vector_math.h"
#include "ops/sparse_mla/cpu/kv_dequant.h"

namespace narrows::cpu::NARROWS_ISA {
namespace {

constexpr int kFullVectors = kMlaBlockHeads / kLanes;
constexpr int kHalfVectors = larger(kFullVectors / 2, 1);
constexpr int64_t kTokenStride = MlaWorkspace::kTokenStride;

NARROWS_INLINE F32 maximum(F32 a, F32 b) { return a < b ? b : a; }

NARROWS_INLINE int heads_in(const MlaTask& task, int block) {
  return smaller(task.heads - block * kMlaBlockHeads, kMlaBlockHeads);
}

void load_queries(const SparseMlaParams& params, const MlaTask& task, MlaWorkspace& workspace) {
  const int dims = params.problem.dims;
  if (task.heads % kMlaBlockHeads != 0)
    memset(workspace.queries[task.head_blocks() - 1], 0, sizeof(workspace.queries[0]));
  for (int head = 0; head < task.heads; ++head) {
    float* floats = workspace.kv[0];
    upconvert(params.q.at(task.row, task.first_head + head), params.dtype, kMlaValueDims, floats);
    if (dims > kMlaValueDims)
      upconvert(params.q_rope.at(task.row, task.first_head + head), params.dtype, kMlaRopeDims, floats + kMlaValueDims);
    HeadVector* queries = workspace.queries[head / kMlaBlockHeads];
    NARROWS_UNROLL for (int d = 0; d < dims; ++d) queries[d][head % kMlaBlockHeads] = floats[d];
  }
}

/// Converts the next unmasked tokens, from `list_index` on, into the KV tile. Returns how many there are.
NARROWS_KERNEL int load_tile(const SparseMlaParams& params, const MlaTask& task, int64_t& list_index, int64_t end,
                             MlaWorkspace& workspace) {
  constexpr int kPrefetchAhead = 3;
  TokenAddress addresses[kMlaTileTokens];
  CacheEncoding encodings[kMlaTileTokens];
  const int32_t kv_length = params.kv.list_length(task.view.kv);
  int count = 0;
  for (; list_index < end && count < kMlaTileTokens; ++list_index) {
    const bool in_kv = list_index < kv_length;
    const MlaSource& source = in_kv ? params.kv : params.compressed;
    const int32_t token = source.token_at(task.row, in_kv ? task.view.kv : task.view.compressed,
                                          static_cast<int32_t>(in_kv ? list_index : list_index - kv_length));
    if (token < 0) continue;
    addresses[count] = source.address(task.view.sequence, token);
    encodings[count++] = source.encoding;
  }
  for (int index = -kPrefetchAhead; index < count; ++index) {
    const int ahead = index + kPrefetchAhead;
    if (ahead < count) prefetch_token(params, encodings[ahead], addresses[ahead]);
    if (index < 0) continue;
    store(workspace.kv[index] + kMlaValueDims, F32{});  // PV's last register tile reads past V.
    load_token(params, encodings[index], addresses[index], workspace.kv[index]);
  }
  memset(workspace.kv + count, 0, (round_up(count, kAccumVectors) - count) * sizeof(workspace.kv[0]));
  return count;
}

/// The inner loop of both GEMMs: acc[r] += Σ_step elements[r · kRowStride + step · kStepStride] · heads[step], added in
/// the order of the steps.
template <int64_t kRowStride, int64_t kStepStride, int kRows, int kVectors>
NARROWS_INLINE void accumulate(const float* elements, const HeadVector* heads, int steps, F32 (&acc)[kRows][kVectors]) {
  _Pragma("GCC unroll 2") for (int step = 0; step < steps; ++step, elements += kStepStride) {
    F32 lanes[kVectors];
    NARROWS_UNROLL for (int v = 0; v < kVectors; ++v) lanes[v] = load<F32>(heads[step] + v * kLanes);
    NARROWS_UNROLL for (int r = 0; r < kRows; ++r) {
      const F32 element = broadcast(elements[r * kRowStride]);
      NARROWS_UNROLL for (int v = 0; v < kVectors; ++v) acc[r][v] = multiply_add(element, lanes[v], acc[r][v]);
    }
  }
}

template <int kRows, int kVectors>
NARROWS_INLINE void store_acc(const F32 (&acc)[kRows][kVectors], HeadVector* rows) {
  NARROWS_UNROLL for (int r = 0; r < kRows; ++r) {
    NARROWS_UNROLL for (int v = 0; v < kVectors; ++v) store(rows[r] + v * kLanes, acc[r][v]);
  }
}

/// Leaves the tile's scores, Q · K, in `probs`.
template <int kVectors>
NARROWS_KERNEL void qk_gemm(MlaWorkspace& workspace, int count, const HeadVector* queries, int dims) {
  constexpr int kRows = kAccumVectors / kVectors;
  for (int first = 0; first < count; first += kRows) {
    F32 acc[kRows][kVectors] = {};
    accumulate<kTokenStride, 1>(workspace.kv[first], queries, dims, acc);
    store_acc(acc, workspace.probs + first);
  }
}

/// Turns scores into probabilities in place, for one vector of heads from `lane` on. Returns the factor that rescales
/// the accumulator.
NARROWS_KERNEL F32 online_softmax(HeadVector* probs, int count, float scale, int64_t lane, HeadBlockSoftmax& softmax) {
  const F32 old_max = load<F32>(softmax.row_max + lane);
  F32 row_max = old_max;
  for (int token = 0; token < count; ++token) row_max = maximum(row_max, load<F32>(probs[token] + lane) * scale);
  F32 row_sum = {};
  for (int token = 0; token < count; ++token) {
    const F32 prob = exponential(load<F32>(probs[token] + lane) * scale - row_max);
    store(probs[token] + lane, prob);
    row_sum += prob;
  }
  const F32 rescale = exponential(old_max - row_max);
  store(softmax.row_max + lane, row_max);
  store(softmax.row_sum + lane, load<F32>(softmax.row_sum + lane) * rescale + row_sum);
  return rescale;
}

template <int kVectors>
NARROWS_KERNEL void pv_gemm(const MlaWorkspace& workspace, int count, const F32* rescale, HeadBlockSoftmax& softmax) {
  constexpr int kRows = kAccumVectors / kVectors;
  for (int first = 0; first < kMlaValueDims; first += kRows) {
    F32 acc[kRows][kVectors];
    NARROWS_UNROLL for (int r = 0; r < kRows; ++r) {
      NARROWS_UNROLL for (int v = 0; v < kVectors; ++v) {
        acc[r][v] = load<F32>(softmax.acc[first + r] + v * kLanes) * rescale[v];
      }
    }
    accumulate<1, kTokenStride>(&workspace.kv[0][first], workspace.probs, count, acc);
    store_acc(acc, softmax.acc + first);
  }
}

template <int kVectors>
void attend_tile(const SparseMlaParams& params, MlaWorkspace& workspace, int count, int block,
                 HeadBlockSoftmax& softmax) {
  qk_gemm<kVectors>(workspace, count, workspace.queries[block], params.problem.dims);
  F32 rescale[kVectors];
  for (int v = 0; v < kVectors; ++v)
    rescale[v] = online_softmax(workspace.probs, count, params.softmax_scale, v * kLanes, softmax);
  pv_gemm<kVectors>(workspace, count, rescale, softmax);
}

void attend(const SparseMlaParams& params, const MlaTask& task, int64_t first, int64_t end, MlaWorkspace& workspace,
            HeadBlockSoftmax* softmax) {
  for (int block = 0; block < task.head_blocks(); ++block) {
    memset(&softmax[block], 0, sizeof(HeadBlockSoftmax));
    for (float& row_max : softmax[block].row_max) row_max = -FLT_MAX;
  }
  for (int64_t list_index = first; list_index < end;) {
    const int count = load_tile(params, task, list_index, end, workspace);
    for (int block = 0; count > 0 && block < task.head_blocks(); ++block) {
      const bool fits_half_block = heads_in(task, block) <= kMlaBlockHeads / 2;
      // NOLINTNEXTLINE(misc-redundant-expression): they are the same where one vector holds a head block.
      (fits_half_block ? attend_tile<kHalfVectors> : attend_tile<kFullVectors>)(params, workspace, count, block,
                                                                                softmax[block]);
    }
  }
}

void combine(const MlaTask& task, const HeadBlockSoftmax* from, HeadBlockSoftmax* into) {
  for (int block = 0; block < task.head_blocks(); ++block, ++from, ++into) {
    for (int64_t lane = 0; lane < heads_in(task, block); lane += kLanes) {
      const F32 row_max = maximum(load<F32>(into->row_max + lane), load<F32>(from->row_max + lane));
      const F32 into_scale = exponential(load<F32>(into->row_max + lane) - row_max);
      const F32 from_scale = exponential(load<F32>(from->row_max + lane) - row_max);
      const auto mix = [&](const float* part, float* combined) {
        store(combined + lane,
              multiply_add(load<F32>(part + lane), from_scale, load<F32>(combined + lane) * into_scale));
      };
      store(into->row_max + lane, row_max);
      mix(from->row_sum, into->row_sum);
      for (int d = 0; d < kMlaValueDims; ++d) mix(from->acc[d], into->acc[d]);
    }
  }
}

void finalize(const SparseMlaParams& params, const MlaTask& task, const HeadBlockSoftmax* softmax) {
  for (int head = 0; head < task.heads; ++head) {
    const HeadBlockSoftmax& block = softmax[head / kMlaBlockHeads];
    const int lane = head % kMlaBlockHeads;
    const float sink = params.sink(task.view, task.first_head + head);
    const float row_max = larger(block.row_max[lane], sink);
    const float rescale = expf(block.row_max[lane] - row_max);
    const float row_sum = block.row_sum[lane] * rescale + expf(sink - row_max);
    const float factor = row_sum == 0 ? 0 : rescale / row_sum;
    const int64_t query = task.row * params.problem.heads + task.first_head + head;
    params.lse[query] = row_max + logf(row_sum);
    for (int d = 0; d < kMlaValueDims; d += kLanes) {
      F32 acc = {};
      NARROWS_UNROLL for (int i = 0; i < kLanes; ++i) acc[i] = block.acc[d + i][lane];
      store_floats(params.out, params.dtype, query * kMlaValueDims + d, acc * factor);
    }
  }
}

}  // namespace
}  // namespace narrows::cpu::NARROWS_ISA

template <>
narrows::MlaMicrokernels narrows::mla_microkernels<narrows::cpu::Isa::NARROWS_ISA>() {
  namespace simd = cpu::NARROWS_ISA;
  return {simd::load_queries, simd::attend, simd::combine, simd::finalize};
}
