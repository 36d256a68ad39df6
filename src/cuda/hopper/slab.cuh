#pragma once

#include "cuda/hopper/wgmma.cuh"

namespace kiln::cuda::hopper {

/// Four 8 × 8 blocks of bf16 between shared memory and four registers of each lane. Each lane names
/// one block's row.
__device__ inline void load_blocks(uint32_t* r, uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(row)
               : "memory");
}
__device__ inline void store_blocks(const uint32_t* r, uint32_t row) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
               : "memory");
}

/// A warp's 16 × 64 bf16 values, in the layout of a matmul's registers. Pair i holds fp32 results
/// 2i and 2i + 1, and pairs 4s to 4s + 3 are the left operand of inner step s.
struct Slab {
  static constexpr int kPairs = 16;
  static constexpr int kSteps = 4;
  uint32_t pairs[kPairs];

  __device__ static int row_of(int pair) { return lane_index() / 4 + pair % 2 * 8; }
  __device__ static int col_of(int pair) { return pair / 2 * 8 + lane_index() % 4 * 2; }

  __device__ static Slab of(const float* values, float scale = 1) {
    Slab slab;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      slab.pairs[i] = to_bf16_pair(values[2 * i] * scale, values[2 * i + 1] * scale);
    }
    return slab;
  }

  __device__ void widen(float* values) const {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      values[2 * i] = low_of(pairs[i]);
      values[2 * i + 1] = high_of(pairs[i]);
    }
  }

  [[nodiscard]] __device__ const uint32_t* step(int index) const { return pairs + 4 * index; }

  /// From 16 rows of a tile.
  __device__ static Slab load(uint32_t rows) {
    Slab slab;
#pragma unroll
    for (int s = 0; s < kSteps; ++s) load_blocks(slab.pairs + 4 * s, in_rows(rows, s));
    return slab;
  }

  /// From the 16 columns of a 64-row tile that fall to this warp of its warpgroup.
  __device__ static Slab load_transposed(uint32_t tile, int warp) {
    Slab slab;
#pragma unroll
    for (int s = 0; s < kSteps; ++s) {
      uint32_t* r = slab.pairs + 4 * s;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                   : "r"(in_columns(tile, warp, s))
                   : "memory");
    }
    return slab;
  }

  __device__ void store(uint32_t rows) const {
#pragma unroll
    for (int s = 0; s < kSteps; ++s) store_blocks(step(s), in_rows(rows, s));
  }

  __device__ void store_transposed(uint32_t tile, int warp) const {
#pragma unroll
    for (int s = 0; s < kSteps; ++s) {
      const uint32_t* r = step(s);
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       in_columns(tile, warp, s)),
                   "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
                   : "memory");
    }
  }

  /// To global memory, through a buffer that the warp's latest `Pending` stores do not use.
  template <int Pending>
  __device__ void write(const CUtensorMap& map, Coordinates at, uint32_t buffer) const {
    wait_stores_read<Pending>();
    __syncwarp();
    store(buffer);
    publish_shared();
    __syncwarp();
    if (lane_index() == 0) store_tile(map, at, buffer);
  }

  /// The lane's row of the blocks of step s, in 16 rows of a tile.
  __device__ static uint32_t in_rows(uint32_t rows, int s) {
    return swizzled(rows, lane_index() % 16, 2 * s + lane_index() / 16);
  }

 private:
  __device__ static uint32_t swizzled(uint32_t tile, int row, int chunk) {
    return tile + row * kRowBytes + (chunk ^ (row % 8)) * 16;
  }
  __device__ static uint32_t in_columns(uint32_t tile, int warp, int s) {
    const int lane = lane_index();
    return swizzled(tile, lane % 8 + lane / 16 * 8, 2 * warp + lane / 8 % 2) +
           s * kInnerStep * kRowBytes;
  }
};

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
