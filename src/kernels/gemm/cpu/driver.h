// Cuts a matrix product into tasks for any kernel of tiles.h, and hands the sums to the caller's epilogue.
//
// A task multiplies one strip of weights, which stays in the second-level cache, by a block of tiles. Product starts no
// threads and owns no memory, so a caller with many small products, such as experts, can spread them as it likes.
#pragma once

#include <cstdint>

#include "kernels/gemm/cpu/fp8.h"
#include "kernels/gemm/cpu/int4.h"
#include "kernels/gemm/cpu/int8.h"
#include "kernels/gemm/cpu/plain_rows.h"

namespace narrows::cpu::NARROWS_ISA {

/// a · bᵀ, where b has `rows` rows in CodeLayout::kPanels or kRows and outlives this object.
template <class Kernel>
class Product {
 public:
  Product(const Activations& a, const PackedMatrix& b, int64_t rows)
      : kernel_(a, b), b_(b), tokens_(a.tokens), rows_(rows), depth_(a.depth) {}

  [[nodiscard]] int64_t tiles() const { return ceil_div(tokens_, Kernel::kTileTokens); }
  [[nodiscard]] int64_t tasks() const { return blocks() * strips(); }
  [[nodiscard]] int64_t tile_bytes() const { return round_up(kernel_.tile_bytes(), kCacheLine); }
  [[nodiscard]] int64_t prepared_bytes() const { return tiles() * tile_bytes(); }
  /// What each thread needs for itself.
  [[nodiscard]] int64_t worker_bytes() const { return is_packed() ? 0 : kStripRows * round_up(depth_, kChunk); }

  /// Every tile is prepared before any task runs. `prepared` has prepared_bytes(). It starts on a cache
  /// line, as does `own` below.
  void prepare(int64_t first_tile, int64_t last_tile, uint8_t* prepared) const {
    for (int64_t index = first_tile; index < last_tile; ++index) kernel_.prepare(tile(index, prepared));
  }

  /// Calls epilogue(strip) for each task, and what that returns with (token, StripSums) for each of the task's tokens.
  template <class Epilogue>
  void run(int64_t first_task, int64_t last_task, uint8_t* prepared, uint8_t* own, const Epilogue& epilogue) const {
    for (int64_t task = first_task; task < last_task; ++task) {
      const int64_t block = task / strips();
      const int64_t first_tile = block * tiles() / blocks();
      const int64_t count = (block + 1) * tiles() / blocks() - first_tile;
      const Strip weights = strip(task % strips(), own);
      const auto finish = epilogue(weights);
      for (int64_t turn = 0; turn < count; ++turn) {
        const Tile tokens = tile(first_tile + turn, prepared);
        StripSums sums[Kernel::kTileTokens];
        multiply(tokens, weights, task + 1 < last_task ? prefetcher(task + 1, turn, count) : Prefetcher{}, sums);
        for (int64_t token = 0; token < tokens.tokens; ++token) finish(tokens.first_token + token, sums[token]);
      }
    }
  }

 private:
  static constexpr int64_t kBlockTiles = 256 / Kernel::kTileTokens;

  [[nodiscard]] bool is_packed() const { return b_.layout == CodeLayout::kPanels; }
  [[nodiscard]] int64_t strips() const { return ceil_div(rows_, kStripRows); }
  [[nodiscard]] int64_t blocks() const { return ceil_div(tiles(), kBlockTiles); }

  [[nodiscard]] Tile tile(int64_t index, uint8_t* prepared) const {
    const int64_t first = index * Kernel::kTileTokens;
    return {first, smaller<int64_t>(Kernel::kTileTokens, tokens_ - first), prepared + index * tile_bytes()};
  }

  [[nodiscard]] Strip strip(int64_t index, uint8_t* own) const {
    Strip result = {index * kStripRows, smaller(kStripRows, rows_ - index * kStripRows), {}, {}};
    const int64_t row_bytes = is_packed() ? b_.row_bytes : round_up(depth_, kChunk);
    const uint8_t* panels = is_packed() ? b_.codes + result.first_row * row_bytes : own;
    for (int64_t row = 0; !is_packed() && row < result.rows; row += kPanelRows) {
      pack_panel(b_, result.first_row + row, smaller(kPanelRows, result.rows - row), depth_, own + row * row_bytes);
    }
    for (int v = 0; v < kStripVectors; ++v) {
      const int64_t row = v * kLanes < result.rows ? v * kLanes : 0;
      result.vector_row[v] = result.first_row + row;
      result.codes[v] = panels + row / kPanelRows * kPanelRows * row_bytes + row % kPanelRows * 4;
    }
    return result;
  }

  /// Each of a task's `turns` tiles fetches its share of the next task's strip. Plain rows have pack_panel for that.
  [[nodiscard]] Prefetcher prefetcher(int64_t next_task, int64_t turn, int64_t turns) const {
    // One token reads one-byte panels front to back as fast as they come, which the processor's prefetcher serves
    // better.
    const bool one_stream =
        tokens_ == 1 && (b_.type == CodeType::kInt8 || (b_.type == CodeType::kFp8 && kStripRows == kPanelRows));
    if (!is_packed() || one_stream) return {};
    const int64_t step = kStripRows * kChunk / codes_per_byte(b_.type) / turns;
    const int64_t next = next_task % strips() * kStripRows * b_.row_bytes;
    return {reinterpret_cast<uintptr_t>(b_.codes) + next + turn * step * ceil_div(depth_, kChunk), step};
  }

  template <int kTokens = Kernel::kTileTokens>
  void multiply(const Tile& tokens, const Strip& weights, const Prefetcher& fetch, StripSums* sums) const {
    if constexpr (kTokens > 1) {
      if (tokens.tokens < kTokens) return multiply<kTokens - 1>(tokens, weights, fetch, sums);
    }
    kernel_.template multiply<kTokens>(tokens, weights, fetch, sums);
  }

  Kernel kernel_;
  const PackedMatrix& b_;
  int64_t tokens_;
  int64_t rows_;
  int64_t depth_;
};

/// Calls body(product) with the Product whose kernel suits the weights.
template <class Body>
auto with_product(const Activations& a, const PackedMatrix& b, int64_t rows, const Body& body) {
  if (b.type == CodeType::kInt8) return body(Product<Int8Kernel>(a, b, rows));
  if (b.type == CodeType::kFp8) return body(Product<Fp8Kernel>(a, b, rows));
  if (b.group_scales == GroupScales::kFloat) return body(Product<Int4Kernel<true>>(a, b, rows));
  return body(Product<Int4Kernel<false>>(a, b, rows));
}

}  // namespace narrows::cpu::NARROWS_ISA
