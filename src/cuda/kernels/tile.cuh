#pragma once

// 64 × 64 tiles in plain fp32 arithmetic, for the kernels that must take any shape. A block has
// 16 × 16 threads. Thread (y, x) holds rows y + 16i and columns x + 16j of a result.

#include "cuda/kernels/pack.cuh"

namespace kiln::cuda {

inline constexpr int kTile = 64;
inline constexpr int kTileSide = 16;
inline constexpr int kTileThreads = kTileSide * kTileSide;
inline constexpr int kPerThread = kTile / kTileSide;

/// A matrix in global memory. Reads beyond its edges give 0.
template <class T>
struct Matrix {
  T* data;
  int64_t stride, rows, cols;
};

struct Fragment {
  float at[kPerThread][kPerThread]{};

  __device__ static int row(int i) {
    return static_cast<int>(threadIdx.x) / kTileSide + kTileSide * i;
  }
  __device__ static int col(int j) {
    return static_cast<int>(threadIdx.x) % kTileSide + kTileSide * j;
  }

  /// Calls body(i, j) for each of the thread's elements.
  template <class Body>
  __device__ static void for_each(const Body& body) {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
#pragma unroll
      for (int j = 0; j < kPerThread; ++j) body(i, j);
    }
  }

  template <class T>
  __device__ void store(const Matrix<T>& to, int64_t first_row, int64_t first_col) const {
    for_each([&](int i, int j) {
      const int64_t r = first_row + row(i);
      const int64_t c = first_col + col(j);
      if (r < to.rows && c < to.cols) to.data[r * to.stride + c] = at[i][j];
    });
  }
};

/// In shared memory. The extra column spreads a column's elements over the banks.
struct Tile {
  float at[kTile][kTile + 1];

  template <class T>
  __device__ void load(const Matrix<T>& from, int64_t first_row, int64_t first_col) {
    for (unsigned e = threadIdx.x; e < kTile * kTile; e += kTileThreads) {
      const int64_t r = first_row + e / kTile;
      const int64_t c = first_col + e % kTile;
      const bool inside = r < from.rows && c < from.cols;
      at[e / kTile][e % kTile] = inside ? static_cast<float>(from.data[r * from.stride + c]) : 0;
    }
  }

  __device__ void load(const Fragment& from) {
    Fragment::for_each(
        [&](int i, int j) { at[Fragment::row(i)][Fragment::col(j)] = from.at[i][j]; });
  }
};

/// sum += a · b, with either transposed. It has a barrier before it reads the tiles and after.
template <bool TransposeA, bool TransposeB>
__device__ void multiply_add(Fragment& sum, const Tile& a, const Tile& b) {
  __syncthreads();
#pragma unroll 4
  for (int k = 0; k < kTile; ++k) {
    Fragment::for_each([&](int i, int j) {
      const int r = Fragment::row(i);
      const int c = Fragment::col(j);
      sum.at[i][j] +=
          (TransposeA ? a.at[k][r] : a.at[r][k]) * (TransposeB ? b.at[c][k] : b.at[k][c]);
    });
  }
  __syncthreads();
}

}  // namespace kiln::cuda
