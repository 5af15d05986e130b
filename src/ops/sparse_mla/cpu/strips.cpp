#include "ops/sparse_mla/cpu/strips.h"

#include <cfloat>
#include <cmath>

#include "cpu/vector_math.h"
#include "ops/sparse_mla/cpu/entries.h"

namespace narrows::cpu::NARROWS_ISA {
namespace {

constexpr int kFullVectors = kStripHeads / kLanes;
constexpr int kHalfVectors = larger(kFullVectors / 2, 1);
constexpr int64_t kEntryStride = StripWorkspace::kEntryStride;

NARROWS_INLINE F32 maximum(F32 a, F32 b) { return a < b ? b : a; }

NARROWS_INLINE int heads_in(const HeadGroup& group, int strip) {
  return smaller(group.heads - strip * kStripHeads, kStripHeads);
}

void load_queries(const SparseMlaParams& params, const HeadGroup& group, StripWorkspace& space) {
  const int dims = params.work.dims;
  const uint16_t* q = params.q + (group.row * params.work.heads + group.first_head) * dims;
  if (group.heads % kStripHeads != 0) memset(space.queries[group.strips() - 1], 0, sizeof(space.queries[0]));
  for (int head = 0; head < group.heads; ++head, q += dims) {
    float* wide = space.entries[0];
    widen_floats(q, params.dtype, dims, wide);
    StripRow* queries = space.queries[head / kStripHeads];
    NARROWS_UNROLL for (int d = 0; d < dims; ++d) queries[d][head % kStripHeads] = wide[d];
  }
}

/// Widens the next entries that count, from `term` on, and returns how many there are.
NARROWS_KERNEL int load_tile(const SparseMlaParams& params, const HeadGroup& group, int64_t& term, int64_t end,
                             StripWorkspace& space) {
  constexpr int kPrefetchAhead = 3;
  EntryAddress addresses[kTileEntries];
  CacheEncoding encodings[kTileEntries];
  const int32_t kv_terms = params.kv.terms(group.view.kv);
  int count = 0;
  for (; term < end && count < kTileEntries; ++term) {
    const bool in_kv = term < kv_terms;
    const MlaSource& source = in_kv ? params.kv : params.compressed;
    const int32_t entry = source.entry(group.row, in_kv ? group.view.kv : group.view.compressed,
                                       static_cast<int32_t>(in_kv ? term : term - kv_terms));
    if (entry < 0) continue;
    addresses[count] = source.address(group.view.sequence, entry);
    encodings[count++] = source.encoding;
  }
  for (int index = -kPrefetchAhead; index < count; ++index) {
    const int ahead = index + kPrefetchAhead;
    if (ahead < count) prefetch_entry(params, encodings[ahead], addresses[ahead]);
    if (index < 0) continue;
    store(space.entries[index] + kMlaValueDims, F32{});  // The last sums of a strip lie past the value.
    widen_entry(params, encodings[index], addresses[index], space.entries[index]);
  }
  memset(space.entries + count, 0, (round_up(count, kRegisterSums) - count) * sizeof(space.entries[0]));
  return count;
}

/// sums[r] += Σ_step elements[r · kRowStride + step · kStepStride] · heads[step], in the order of the steps.
template <int64_t kRowStride, int64_t kStepStride, int kRows, int kVectors>
NARROWS_INLINE void accumulate(const float* elements, const StripRow* heads, int steps, F32 (&sums)[kRows][kVectors]) {
  _Pragma("GCC unroll 2") for (int step = 0; step < steps; ++step, elements += kStepStride) {
    F32 lanes[kVectors];
    NARROWS_UNROLL for (int v = 0; v < kVectors; ++v) lanes[v] = load<F32>(heads[step] + v * kLanes);
    NARROWS_UNROLL for (int r = 0; r < kRows; ++r) {
      const F32 element = broadcast(elements[r * kRowStride]);
      NARROWS_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = multiply_add(element, lanes[v], sums[r][v]);
    }
  }
}

template <int kRows, int kVectors>
NARROWS_INLINE void store_sums(const F32 (&sums)[kRows][kVectors], StripRow* rows) {
  NARROWS_UNROLL for (int r = 0; r < kRows; ++r) {
    NARROWS_UNROLL for (int v = 0; v < kVectors; ++v) store(rows[r] + v * kLanes, sums[r][v]);
  }
}

/// Leaves each entry's products with the queries in `weights`.
template <int kVectors>
NARROWS_KERNEL void score(StripWorkspace& space, int count, const StripRow* queries, int dims) {
  constexpr int kRows = kRegisterSums / kVectors;
  for (int first = 0; first < count; first += kRows) {
    F32 sums[kRows][kVectors] = {};
    accumulate<kEntryStride, 1>(space.entries[first], queries, dims, sums);
    store_sums(sums, space.weights + first);
  }
}

/// Turns those into weights, in the lanes from `lane` on, and returns the factor by which the earlier sums shrink.
NARROWS_KERNEL F32 weigh(StripRow* weights, int count, float scale, int64_t lane, StripSoftmax& softmax) {
  const F32 before = load<F32>(softmax.largest + lane);
  F32 largest = before;
  for (int entry = 0; entry < count; ++entry) largest = maximum(largest, load<F32>(weights[entry] + lane) * scale);
  F32 total = {};
  for (int entry = 0; entry < count; ++entry) {
    const F32 weight = exponential(load<F32>(weights[entry] + lane) * scale - largest);
    store(weights[entry] + lane, weight);
    total += weight;
  }
  const F32 decay = exponential(before - largest);
  store(softmax.largest + lane, largest);
  store(softmax.total + lane, load<F32>(softmax.total + lane) * decay + total);
  return decay;
}

template <int kVectors>
NARROWS_KERNEL void add_values(const StripWorkspace& space, int count, const F32* decay, StripSoftmax& softmax) {
  constexpr int kRows = kRegisterSums / kVectors;
  for (int first = 0; first < kMlaValueDims; first += kRows) {
    F32 sums[kRows][kVectors];
    NARROWS_UNROLL for (int r = 0; r < kRows; ++r) {
      NARROWS_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = load<F32>(softmax.sums[first + r] + v * kLanes) * decay[v];
      }
    }
    accumulate<1, kEntryStride>(&space.entries[0][first], space.weights, count, sums);
    store_sums(sums, softmax.sums + first);
  }
}

template <int kVectors>
void add_tile(const SparseMlaParams& params, StripWorkspace& space, int count, int strip, StripSoftmax& softmax) {
  score<kVectors>(space, count, space.queries[strip], params.work.dims);
  F32 decay[kVectors];
  for (int v = 0; v < kVectors; ++v) decay[v] = weigh(space.weights, count, params.softmax_scale, v * kLanes, softmax);
  add_values<kVectors>(space, count, decay, softmax);
}

void attend(const SparseMlaParams& params, const HeadGroup& group, int64_t first, int64_t end, StripWorkspace& space,
            StripSoftmax* softmax) {
  for (int strip = 0; strip < group.strips(); ++strip) {
    memset(&softmax[strip], 0, sizeof(StripSoftmax));
    for (float& largest : softmax[strip].largest) largest = -FLT_MAX;
  }
  for (int64_t term = first; term < end;) {
    const int count = load_tile(params, group, term, end, space);
    for (int strip = 0; count > 0 && strip < group.strips(); ++strip) {
      const bool is_half = heads_in(group, strip) <= kStripHeads / 2;
      // NOLINTNEXTLINE(misc-redundant-expression): they are the same where one vector holds a strip.
      (is_half ? add_tile<kHalfVectors> : add_tile<kFullVectors>)(params, space, count, strip, softmax[strip]);
    }
  }
}

void merge(const HeadGroup& group, const StripSoftmax* from, StripSoftmax* into) {
  for (int strip = 0; strip < group.strips(); ++strip, ++from, ++into) {
    for (int64_t lane = 0; lane < heads_in(group, strip); lane += kLanes) {
      const F32 largest = maximum(load<F32>(into->largest + lane), load<F32>(from->largest + lane));
      const F32 kept = exponential(load<F32>(into->largest + lane) - largest);
      const F32 added = exponential(load<F32>(from->largest + lane) - largest);
      const auto mix = [&](const float* part, float* whole) {
        store(whole + lane, multiply_add(load<F32>(part + lane), added, load<F32>(whole + lane) * kept));
      };
      store(into->largest + lane, largest);
      mix(from->total, into->total);
      for (int d = 0; d < kMlaValueDims; ++d) mix(from->sums[d], into->sums[d]);
    }
  }
}

void finish(const SparseMlaParams& params, const HeadGroup& group, const StripSoftmax* softmax) {
  for (int head = 0; head < group.heads; ++head) {
    const StripSoftmax& strip = softmax[head / kStripHeads];
    const int lane = head % kStripHeads;
    const float sink = params.sink(group.view, group.first_head + head);
    const float largest = larger(strip.largest[lane], sink);
    const float decay = expf(strip.largest[lane] - largest);
    const float total = strip.total[lane] * decay + expf(sink - largest);
    const float factor = total == 0 ? 0 : decay / total;
    const int64_t query = group.row * params.work.heads + group.first_head + head;
    params.lse[query] = largest + logf(total);
    for (int d = 0; d < kMlaValueDims; d += kLanes) {
      F32 sums = {};
      NARROWS_UNROLL for (int i = 0; i < kLanes; ++i) sums[i] = strip.sums[d + i][lane];
      store_floats(params.out, params.dtype, query * kMlaValueDims + d, sums * factor);
    }
  }
}

}  // namespace
}  // namespace narrows::cpu::NARROWS_ISA

template <>
narrows::StripKernels narrows::strip_kernels<narrows::cpu::Isa::NARROWS_ISA>() {
  namespace simd = cpu::NARROWS_ISA;
  return {simd::load_queries, simd::attend, simd::merge, simd::finish};
}
