#pragma once

// The parts of the MLP's epilogues that bf16 and FP8 share.

#include "cuda/hopper/gemm.cuh"
#include "cuda/kernels/bias_grad.cuh"
#include "cuda/kernels/gelu.cuh"

namespace kiln::cuda::hopper {

/// A thread's part of the bias for 64 columns. It is 0 if there is none.
class ChunkBias {
 public:
  __device__ ChunkBias(const uint32_t* all_pairs, int first_col, int cols) {
#pragma unroll
    for (int i = 0; i < Slab::kPairs / 2; ++i) {
      const int col = first_col + Slab::col_of(2 * i);
      pairs_[i] = all_pairs != nullptr && col < cols ? __ldg(all_pairs + col / 2) : 0;
    }
  }

  [[nodiscard]] __device__ Slab added_to(const float* values, float factor) const {
    Slab slab;
#pragma unroll
    for (int i = 0; i < Slab::kPairs; ++i) {
      slab.pairs[i] = to_bf16_pair(values[2 * i] * factor + low_of(pairs_[i / 2]),
                                   values[2 * i + 1] * factor + high_of(pairs_[i / 2]));
    }
    return slab;
  }

 private:
  uint32_t pairs_[Slab::kPairs / 2];
};

/// Calls body(number, place, factor · sums + bias) for each of the warp's slabs in turn.
template <class Body>
__device__ void for_each_biased_slab(const GemmTile& tile, GemmSums& sums, float factor,
                                     const uint32_t* bias_pairs, int cols, const Body& body) {
#pragma unroll
  for (int chunk = 0; chunk < kGemmChunks; ++chunk) {
    const ChunkBias bias(bias_pairs, tile.col + chunk * kTileCols, cols);
#pragma unroll
    for (int half = 0; half < kGemmHalves; ++half) {
      body(chunk * kGemmHalves + half, tile.slab(half, chunk),
           bias.added_to(sums[half] + chunk * 2 * Slab::kPairs, factor));
    }
  }
}

/// Starts copying one of the warp's slabs to one of its buffers.
__device__ inline void fetch_slab(const CUtensorMap& map, const GemmTile& tile, int slab,
                                  int buffer) {
  if (lane_index() != 0) return;
  tile.loaded[slab].arrive_expecting(SharedTile<kWarpRows>::kBytes);
  load_tile(tile.buffer(buffer), map, tile.slab(slab % kGemmHalves, slab / kGemmHalves),
            tile.loaded[slab]);
}

__device__ inline void apply_gelu_slope(float* values, const Slab& pre) {
#pragma unroll
  for (int i = 0; i < Slab::kPairs; ++i) {
    values[2 * i] *= gelu_slope<bf16>(low_of(pre.pairs[i]));
    values[2 * i + 1] *= gelu_slope<bf16>(high_of(pre.pairs[i]));
  }
}

/// Adds the four warps' totals, and leaves all buffers free for the next tile.
__device__ inline void store_column_sums(const PartialSums& dbias, const GemmTile& tile,
                                         const float2 (&totals)[kGemmChunks]) {
  const auto totals_of = [&](int warp) {
    return reinterpret_cast<float2*>(tile.buffers[warp][0].bytes);
  };
  wait_stores_read<0>();
  __syncwarp();
#pragma unroll
  for (int chunk = 0; chunk < kGemmChunks; ++chunk) {
    totals_of(tile.warp)[chunk * kWarp + lane_index()] = totals[chunk];
  }
  tile.sync_warpgroup();
  const auto pair = static_cast<int>(threadIdx.x % kWarpgroup);
  if (2 * pair < kGemmCols && tile.col + 2 * pair < dbias.cols) {
    float2 sum{};
#pragma unroll
    for (int warp = 0; warp < 4; ++warp) {
      const float2 part = totals_of(tile.warp / 4 * 4 + warp)[pair];
      sum = {sum.x + part.x, sum.y + part.y};
    }
    reinterpret_cast<float2*>(dbias.row(tile.row / kGemmRows) + tile.col)[pair] = sum;
  }
  publish_shared();
  tile.sync_warpgroup();
}

}  // namespace kiln::cuda::hopper
