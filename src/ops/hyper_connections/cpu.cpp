#include "kernels/residual/cpu.h"

#include "ops/hyper_connections/kernels.h"

namespace narrows {
namespace {

namespace simd = cpu::NARROWS_ISA;
using simd::F32;

/// A group of tokens shares each pass over the weight, a chunk of columns at a time, so that both stay in L1.
constexpr int kGroupTokens = 12;
constexpr int kChunk = 256;
/// The sums that are held in registers.
constexpr int kTileTokens = 3;
constexpr int kTileMixes = 4;
static_assert(kGroupTokens % kTileTokens == 0 && kMaxMixes % kTileMixes == 0);

class GroupProducts {
 public:
  GroupProducts(const HcPreParams& params, int64_t first, int tokens)
      : params_(params), first_(first), tokens_(tokens), mixes_(count_mixes(params.shape.streams)) {}

  void add_chunk(int stream, int column, int count) {
    for (int token = 0; token < tokens_; ++token)
      widen(token, params_.residual.row(first_ + token, stream), column, count);
    for (int mix = 0; mix < mixes_; mix += kTileMixes) {
      for (int token = 0; token < tokens_; token += kTileTokens) {
        add_tile(token, mix, stream * params_.shape.width + column, count);
      }
    }
  }

  void write_coefficients(int token) const {
    float products[kMaxMixes];
    for (int mix = 0; mix < mixes_; ++mix) products[mix] = simd::lane_sum(sums_[token][mix]);
    params_.write_coefficients(first_ + token, products, simd::lane_sum(squares_[token]));
  }

 private:
  void widen(int token, const uint8_t* row, int column, int count) {
    const DType dtype = params_.shape.dtype;
    row += column * size_of(dtype);
    F32 squares = {};
    simd::for_each_vector(0, count, [&](simd::Columns columns) {
      const F32 x = columns.load(row, dtype);
      chunk_[token][columns.first / simd::kLanes] = x;
      squares = simd::multiply_add(x, x, squares);
    });
    squares_[token] += squares;
  }

  /// A tile may reach past the last token or mix. Nothing reads those sums.
  NARROWS_KERNEL void add_tile(int token, int mix, int column, int count) {
    const uint8_t* weights[kTileMixes];
    NARROWS_UNROLL for (int j = 0; j < kTileMixes; ++j) {
      weights[j] = params_.weight.row(smaller(mix + j, mixes_ - 1)) + column * sizeof(float);
    }
    F32 tile[kTileTokens][kTileMixes] = {};
    simd::for_each_vector(
        0, count, [&](simd::Columns columns) __attribute__((always_inline)) {
          NARROWS_UNROLL for (int j = 0; j < kTileMixes; ++j) {
            const F32 weight = columns.load(weights[j]);
            NARROWS_UNROLL for (int i = 0; i < kTileTokens; ++i) {
              tile[i][j] = simd::multiply_add(chunk_[token + i][columns.first / simd::kLanes], weight, tile[i][j]);
            }
          }
        });
    NARROWS_UNROLL for (int i = 0; i < kTileTokens; ++i) {
      NARROWS_UNROLL for (int j = 0; j < kTileMixes; ++j) sums_[token + i][mix + j] += tile[i][j];
    }
  }

  const HcPreParams& params_;
  int64_t first_;
  int tokens_;
  int mixes_;
  F32 chunk_[kGroupTokens][kChunk / simd::kLanes] = {};
  F32 sums_[kGroupTokens][kMaxMixes] = {};
  F32 squares_[kGroupTokens] = {};
};

/// Rows to be added up, each with a factor.
struct WeightedRows {
  const uint8_t* rows[kMaxStreams + 1];
  float factors[kMaxStreams + 1];
  int count = 0;

  void add(const uint8_t* row, float factor) {
    rows[count] = row;
    factors[count++] = factor;
  }
};

void write_sum(const WeightedRows terms, const StreamShape shape, uint8_t* out) {
  simd::for_each_vector(0, shape.width, [&](simd::Columns columns) {
    F32 sum = terms.factors[0] * columns.load(terms.rows[0], shape.dtype);
    for (int i = 1; i < terms.count; ++i) {
      sum = simd::multiply_add(simd::broadcast(terms.factors[i]), columns.load(terms.rows[i], shape.dtype), sum);
    }
    columns.store(out, shape.dtype, sum);
  });
}

void pre_group(const HcPreParams& params, int64_t first, int tokens) {
  const StreamShape& shape = params.shape;
  GroupProducts products(params, first, tokens);
  for (int stream = 0; stream < shape.streams; ++stream) {
    for (int column = 0; column < shape.width; column += kChunk) {
      products.add_chunk(stream, column, smaller(kChunk, shape.width - column));
    }
  }
  for (int token = 0; token < tokens; ++token) {
    products.write_coefficients(token);
    WeightedRows terms{};
    for (int i = 0; i < shape.streams; ++i) {
      terms.add(params.residual.row(first + token, i), params.collapse_factors(first + token)[i]);
    }
    write_sum(terms, shape, params.hidden.row(first + token));
  }
}

void post_token(const HcPostParams& params, int64_t token) {
  const int streams = params.shape.streams;
  for (int j = 0; j < streams; ++j) {
    WeightedRows terms{};
    terms.add(params.hidden.row(token), params.post[token * streams + j]);
    for (int i = 0; i < streams; ++i) {
      terms.add(params.residual.row(token, i), params.comb[(token * streams + i) * streams + j]);
    }
    write_sum(terms, params.shape, params.out.row(token, j));
  }
}

}  // namespace

template <>
void hc_pre_cpu<cpu::Isa::NARROWS_ISA>(const Context& context, const HcPreParams& params) {
  for_each_range(context, params.shape.tokens, simd::token_grain(params.shape), [&](int64_t first, int64_t last) {
    for (; first < last; first += kGroupTokens) {
      pre_group(params, first, static_cast<int>(smaller<int64_t>(kGroupTokens, last - first)));
    }
  });
}

template <>
void hc_post_cpu<cpu::Isa::NARROWS_ISA>(const Context& context, const HcPostParams& params) {
  for_each_range(context, params.shape.tokens, simd::token_grain(params.shape), [&](int64_t first, int64_t last) {
    for (int64_t token = first; token < last; ++token) post_token(params, token);
  });
}

}  // namespace narrows
