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
      stage_step<Cols>(to_fp8_pack<Format>(values + 8 * step, factor, largest), step, warp,
                       rows_tile, columns_tile);
    }
    publish_shared();
    return largest;
  }

  /// Writes one step's 16 columns to both tiles, and leaves them to be published. Each word of a
  /// lane's codes has two columns of its upper row, and then of its lower.
  template <int Cols = kSide>
  __device__ static void stage_step(uint2 codes, int step, int warp, uint32_t rows_tile,
                                    uint32_t columns_tile) {
    const int lane = lane_index();
    const int row = warp * kWarpRows + lane / 4;
    const uint32_t chunk =
        Cols == kSide ? chunk_at(rows_tile, row, step) : rows_tile + row * Cols + 16 * step;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t word = i == 0 ? codes.x : codes.y;
      asm volatile("st.shared.u16 [%0], %1; st.shared.u16 [%0 + %3], %2;" ::"r"(chunk + 8 * i +
                                                                                lane % 4 * 2),
                   "h"(static_cast<uint16_t>(word)), "h"(static_cast<uint16_t>(word >> 16U)),
                   "n"(8 * Cols)
                   : "memory");
    }
    // Rows r and r + 8 of a column move as one 16-bit element.
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(
                     chunk_at(columns_tile, 16 * step + lane % 16, warp)),
                 "r"(__byte_perm(codes.x, 0, 0x3120)), "r"(__byte_perm(codes.y, 0, 0x3120))
                 : "memory");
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
