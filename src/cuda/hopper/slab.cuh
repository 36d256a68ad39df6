#pragma once

#include "cuda/hopper/wgmma.cuh"

namespace kiln::cuda::hopper {

/// The reverse of `load_blocks`.
__device__ inline void store_blocks(const uint32_t* r, uint32_t row) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
               : "memory");
}

/// To 16 rows of a tile.
__device__ inline void store_slab(const Slab& slab, uint32_t rows) {
#pragma unroll
  for (int s = 0; s < Slab::kSteps; ++s) store_blocks(slab.step(s), Slab::in_rows(rows, s));
}

__device__ inline void store_transposed(const Slab& slab, uint32_t tile, int warp) {
#pragma unroll
  for (int s = 0; s < Slab::kSteps; ++s) {
    const uint32_t* r = slab.step(s);
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     Slab::in_columns(tile, warp, s)),
                 "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
                 : "memory");
  }
}

/// To global memory, through a buffer that the warp's latest `Pending` stores do not use.
template <int Pending>
__device__ void write_slab(const Slab& slab, const CUtensorMap& map, Coordinates at,
                           uint32_t buffer) {
  wait_stores_read<Pending>();
  __syncwarp();
  store_slab(slab, buffer);
  publish_shared();
  __syncwarp();
  if (lane_index() == 0) store_tile(map, at, buffer);
}

/// d = a · tile, or a · tileᵀ, as the layout says, plus d if `add`.
template <Inner Layout, int N>
__device__ void multiply(float (&d)[N], const Slab& a, uint32_t tile, bool add) {
#pragma unroll
  for (int step = 0; step < Slab::kSteps; ++step) {
    matmul<Layout>(d, a.step(step), operand<Layout>(tile, step), add || step > 0);
  }
}

/// Multiplies two tiles that are both in shared memory.
template <Inner Layout, int N>
__device__ void multiply(float (&d)[N], uint32_t a, uint32_t b, bool add) {
#pragma unroll
  for (int step = 0; step < Slab::kSteps; ++step) {
    matmul_shared<Layout>(d, operand<Layout>(a, step), operand<Layout>(b, step), add || step > 0);
  }
}

/// Sums down the 64 columns of a warp's fp32 results.
class ColumnSums {
 public:
  __device__ void add(const float* values) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      sums_[i] += values[i / 2 * 4 + i % 2] + values[i / 2 * 4 + i % 2 + 2];
  }

  /// The totals of columns 2 · lane and the next. Eight lanes hold parts of each column. In each of
  /// three rounds a lane keeps half of its columns, and trades the other half away.
  __device__ float2 total() {
    fold<8>();
    fold<4>();
    fold<2>();
    return {sums_[0], sums_[1]};
  }

 private:
  static constexpr int kHeld = 16;

  template <int Half>
  __device__ void fold() {
    const bool keeps_upper = (lane_index() & (2 * Half)) != 0;
#pragma unroll
    for (int i = 0; i < Half; ++i) {
      const float kept = keeps_upper ? sums_[i + Half] : sums_[i];
      const float traded = keeps_upper ? sums_[i] : sums_[i + Half];
      sums_[i] = kept + __shfl_xor_sync(kAllLanes, traded, 2 * Half);
    }
  }

  float sums_[kHeld]{};
};

}  // namespace kiln::cuda::hopper
