#pragma once

#include "cuda/hopper/slab.cuh"
#include "cuda/kernels/cast.cuh"

namespace kiln::cuda::hopper {

/// Where a warpgroup's 64 × 64 results go as FP8, by way of a tile in shared memory for each
/// layout.
struct CastTiles {
  static constexpr int kSide = 64;
  static constexpr uint32_t kBytes = kSide * kSide;
  CUtensorMap by_rows, by_columns;
  CastRef ref;

  static bool can_take(const Fp8Tensor& cast) {
    return rows_are_packed(cast.rows) && rows_are_packed(cast.columns);
  }
  /// A tile may also have only 32 columns.
  static CastTiles of(const Fp8Tensor& cast, int cols = kSide) {
    return {tensor_map(cast.rows, kSide, 1, cols), tensor_map(cast.columns, cols),
            CastRef::of(cast, cast.rows)};
  }

  /// Writes a warp's 16 rows, times `factor`, to both tiles. Returns their largest magnitude.
  template <DType Format, int Cols = kSide>
  __device__ static float stage(const float* values, float factor, int warp, uint32_t rows_tile,
                                uint32_t columns_tile) {
    float largest = 0;
#pragma unroll
    for (int step = 0; step < Cols / 16; ++step) {
      largest = fmaxf(largest, stage_step<Format, Cols>(values + 8 * step, step, factor, warp,
                                                        rows_tile, columns_tile));
    }
    publish_shared();
    return largest;
  }

  /// The same for the 16 columns of one step, which are left to be published.
  template <DType Format, int Cols = kSide>
  __device__ static float stage_step(const float* values, int step, float factor, int warp,
                                     uint32_t rows_tile, uint32_t columns_tile) {
    const int lane = lane_index();
    const int row = warp * kWarpRows + lane / 4;
    const uint32_t chunk =
        Cols == kSide ? chunk_at(rows_tile, row, step) : rows_tile + row * Cols + 16 * step;
    float largest = 0;
    uint32_t interleaved[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float* v = values + 4 * i;
      largest =
          fmaxf(fmaxf(largest, fmaxf(fabsf(v[0]), fabsf(v[1]))), fmaxf(fabsf(v[2]), fabsf(v[3])));
      const uint32_t upper = to_fp8_pair<Format>(v[0] * factor, v[1] * factor);
      const uint32_t lower = to_fp8_pair<Format>(v[2] * factor, v[3] * factor);
      asm volatile("st.shared.u16 [%0], %1; st.shared.u16 [%0 + %3], %2;" ::"r"(
                       chunk + 8 * i + lane % 4 * 2),
                   "h"(static_cast<uint16_t>(upper)), "h"(static_cast<uint16_t>(lower)), "n"(8 * Cols)
                   : "memory");
      interleaved[i] = __byte_perm(upper, lower, 0x5140);
    }
    // Rows r and r + 8 of a column move as one 16-bit element.
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(
                     chunk_at(columns_tile, 16 * step + lane % 16, warp)),
                 "r"(interleaved[0]), "r"(interleaved[1])
                 : "memory");
    return largest;
  }

  /// One thread calls this, once all four warps have staged their rows.
  __device__ void store(Coordinates at, uint32_t rows_tile, uint32_t columns_tile) const {
    store_tile(by_rows, at, rows_tile);
    store_tile(by_columns, {at.row, at.col}, columns_tile);
  }

 private:
  __device__ static uint32_t chunk_at(uint32_t tile, int row, int chunk) {
    return tile + row * kSide + (chunk ^ (row / 2 % 4)) * 16;
  }
};

}  // namespace kiln::cuda::hopper
