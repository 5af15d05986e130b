#include "kernels/residual/cpu.h"

#include "ops/hyper_connections/params.h"

namespace narrows {
namespace {

namespace simd = cpu::NARROWS_ISA;
using simd::F32;

/// The GEMM is blocked by tokens and by K, so that a block of the residual and of the weight both stay in L1.
constexpr int kBlockTokens = 12;
constexpr int kBlockK = 256;
/// The microkernel's register tile.
constexpr int kTileTokens = 3;
constexpr int kTileMixes = 4;
static_assert(kBlockTokens % kTileTokens == 0 && kMaxMixes % kTileMixes == 0);

class BlockGemm {
 public:
  BlockGemm(const HcPreParams& params, int64_t first, int tokens)
      : params_(params), first_(first), tokens_(tokens), mixes_(count_mixes(params.shape.streams)) {}

  void add_k_block(int stream, int column, int count) {
    for (int token = 0; token < tokens_; ++token)
      load_row(token, params_.residual.row(first_ + token, stream), column, count);
    for (int mix = 0; mix < mixes_; mix += kTileMixes) {
      for (int token = 0; token < tokens_; token += kTileTokens) {
        microkernel(token, mix, stream * params_.shape.width + column, count);
      }
    }
  }

  void write_coefficients(int token) const {
    float dots[kMaxMixes];
    for (int mix = 0; mix < mixes_; ++mix) dots[mix] = simd::lane_sum(acc_[token][mix]);
    params_.write_coefficients(first_ + token, dots, simd::lane_sum(squares_[token]));
  }

 private:
  void load_row(int token, const uint8_t* row, int column, int count) {
    const DType dtype = params_.shape.dtype;
    row += column * size_of(dtype);
    F32 squares = {};
    simd::for_each_vector(0, count, [&](simd::Columns columns) {
      const F32 x = columns.load(row, dtype);
      x_[token][columns.first / simd::kLanes] = x;
      squares = simd::multiply_add(x, x, squares);
    });
    squares_[token] += squares;
  }

  /// A tile may reach past the last token or mix. Nothing reads those accumulators.
  NARROWS_KERNEL void microkernel(int token, int mix, int column, int count) {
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
              tile[i][j] = simd::multiply_add(x_[token + i][columns.first / simd::kLanes], weight, tile[i][j]);
            }
          }
        });
    NARROWS_UNROLL for (int i = 0; i < kTileTokens; ++i) {
      NARROWS_UNROLL for (int j = 0; j < kTileMixes; ++j) acc_[token + i][mix + j] += tile[i][j];
    }
  }

  const HcPreParams& params_;
  int64_t first_;
  int tokens_;
  int mixes_;
  F32 x_[kBlockTokens][kBlockK / simd::kLanes] = {};
  F32 acc_[kBlockTokens][kMaxMixes] = {};
  F32 squares_[kBlockTokens] = {};
};

/// The terms of a weighted sum of rows.
struct WeightedRows {
  const uint8_t* rows[kMaxStreams + 1];
  float factors[kMaxStreams + 1];
  int count = 0;

  void add(const uint8_t* row, float factor) {
    rows[count] = row;
    factors[count++] = factor;
  }
};

void write_sum(const WeightedRows terms, const ResidualShape shape, uint8_t* out) {
  simd::for_each_vector(0, shape.width, [&](simd::Columns columns) {
    F32 sum = terms.factors[0] * columns.load(terms.rows[0], shape.dtype);
    for (int i = 1; i < terms.count; ++i) {
      sum = simd::multiply_add(simd::broadcast(terms.factors[i]), columns.load(terms.rows[i], shape.dtype), sum);
    }
    columns.store(out, shape.dtype, sum);
  });
}

void pre_block(const HcPreParams& params, int64_t first, int tokens) {
  const ResidualShape& shape = params.shape;
  BlockGemm gemm(params, first, tokens);
  for (int stream = 0; stream < shape.streams; ++stream) {
    for (int column = 0; column < shape.width; column += kBlockK) {
      gemm.add_k_block(stream, column, smaller(kBlockK, shape.width - column));
    }
  }
  for (int token = 0; token < tokens; ++token) {
    gemm.write_coefficients(token);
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
    for (; first < last; first += kBlockTokens) {
      pre_block(params, first, static_cast<int>(smaller<int64_t>(kBlockTokens, last - first)));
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
