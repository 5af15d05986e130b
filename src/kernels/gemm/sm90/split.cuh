// Joins the sums of the blocks that share K, through each other's shared memory.
#pragma once

#include "cuda/shared_memory.cuh"
#include "cuda/sm90/cluster.cuh"
#include "cuda/sm90/mbarrier.cuh"
#include "cuda/warp.cuh"
#include "kernels/gemm/sm90/block.cuh"

namespace narrows::sm90 {

/// The block with share h finishes the lines of warpgroup h, and the others send it theirs, into its idle stages. It
/// adds them in the order of the shares, so that runs repeat. Returns whether this warpgroup now holds whole sums.
template <Variant kVariant, class Sum>
__device__ __forceinline__ bool join_shares(const Block<kVariant>& block, const Tile& tile,
                                            Sum (&sums)[kVariant.width / 2]) {
  // A lane's sums travel in fours, which for the warp are eight lines of the right operand.
  constexpr int kPieces = kVariant.width / 8;
  constexpr int kPieceBytes = cuda::kWarpSize * sizeof(uint4);
  constexpr int kShareBytes = shared_sum_bytes(kVariant.width);
  const DenseTiles& tiles = block.tiles();
  const int share = tiles.share(block.rank);
  const int owner = block.warp / 4;
  const int live = kVariant.tokens_left ? kPieces : clamped((block.token_end(tile) - tile.token + 7) / 8, 0, kPieces);
  const int offset = block.warp % 4 * kPieces * kPieceBytes + block.lane * sizeof(uint4);
  if (block.lane == 0)
    block.shares_full().arrive_and_expect_tx(share == owner ? (tiles.split - 1) * live * kPieceBytes : 0);
  __syncwarp();
  cuda::cluster_sync();

  if (share != owner) {
    const int rank = owner * tiles.pair + (block.rank & (tiles.pair - 1));
    const uint32_t place = cuda::shared_address(block.memory) + (share > owner ? share - 1 : share) * kShareBytes;
    const uint32_t to = cuda::map_shared_rank(place + offset, rank);
    const cuda::Mbarrier done{cuda::map_shared_rank(block.shares_full().address, rank)};
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      if (piece < live) cuda::st_async(to + piece * kPieceBytes, four_sums(sums + 4 * piece), done);
    }
    return false;
  }

  block.shares_full().wait(0);
  const uint8_t* from = block.memory + offset;
#pragma unroll(kVariant.width > 32 ? 1 : 2)
  for (int sender = 1; sender < tiles.split; ++sender, from += kShareBytes) {
    // Pieces that were not sent hold anything, and nobody stores their results.
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const uint4 words = *reinterpret_cast<const uint4*>(from + piece * kPieceBytes);
      sums[4 * piece] += bits_as<Sum>(words.x), sums[4 * piece + 1] += bits_as<Sum>(words.y);
      sums[4 * piece + 2] += bits_as<Sum>(words.z), sums[4 * piece + 3] += bits_as<Sum>(words.w);
    }
  }
  return true;
}

}  // namespace narrows::sm90
