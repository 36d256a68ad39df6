#pragma once

// What kernels share that cast their result to FP8.

#include <cuda_fp8.h>

#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/reduce.cuh"
#include "ops/fp8.h"

namespace kiln::cuda {

/// Two values as FP8, with `low` in the low byte. It rounds to nearest, and saturates.
template <DType Format>
__device__ uint32_t to_fp8_pair(float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE,
                                  Format == DType::kE4M3 ? __NV_E4M3 : __NV_E5M2);
}

/// An Fp8Tensor of a matrix (rows, cols), as a kernel takes it.
struct CastRef {
  uint8_t *by_rows, *by_columns;
  const Fp8Scale* scale;
  float* amax;
  int64_t rows, cols;
  bool interleaved;

  static CastRef of(const Fp8Tensor& cast, const Tensor& like) {
    return {static_cast<uint8_t*>(cast.rows.data()),
            static_cast<uint8_t*>(cast.columns.data()),
            static_cast<const Fp8Scale*>(cast.scale.data()),
            cast.amax.as<float>(),
            like.rows(),
            like.cols(),
            cast.interleaved};
  }

  /// Whole warps call this. Floats that are not negative are ordered as their bits are.
  __device__ void report(float largest) const {
    largest = warp_reduce<Max>(largest);
    if (threadIdx.x % kWarp == 0) atomicMax(reinterpret_cast<int*>(amax), __float_as_int(largest));
  }
};

inline DType format_of(const Fp8Tensor& cast) {
  return (cast.rows ? cast.rows : cast.columns).dtype();
}

/// Eight values times `factor`, as FP8. `largest` rises to their largest magnitude.
template <DType Format, class EightFloats>
__device__ uint2 to_fp8_pack(const EightFloats& values, float factor, float& largest) {
#pragma unroll
  for (int j = 0; j < 8; ++j) largest = fmaxf(largest, fabsf(values[j]));
  const auto word = [&](int j) {
    return __byte_perm(to_fp8_pair<Format>(values[j] * factor, values[j + 1] * factor),
                       to_fp8_pair<Format>(values[j + 2] * factor, values[j + 3] * factor), 0x5410);
  };
  return {word(0), word(4)};
}

/// A thread's 16 rows of 8 columns in FP8. That is enough to write both layouts from registers.
class Patch {
 public:
  static constexpr int kRows = 16;
  static constexpr int kCols = 8;
  /// A warp takes 4 × 8 patches, so it writes 64 bytes in a row.
  static constexpr int kWarpSide = 64;

  struct Place {
    int64_t band;  ///< The warp's, counted down the matrix.
    int64_t row, col;
    bool is_inside;
  };
  static int64_t warps_for(int64_t rows, int64_t cols) {
    return ceil_div(rows, kWarpSide) * ceil_div(cols, kWarpSide);
  }
  /// This thread's patch, in a grid of so many warps.
  __device__ static Place place_in(const CastRef& cast) {
    const int64_t lane = threadIdx.x % kWarp;
    const auto across = static_cast<unsigned>(ceil_div(cast.cols, kWarpSide));
    const auto warp = static_cast<unsigned>(thread_index() / kWarp);
    const int64_t band = warp / across;
    const int64_t row = band * kWarpSide + lane / 8 * kRows;
    const int64_t col = int64_t{warp % across} * kWarpSide + lane % 8 * kCols;
    return {band, row, col, row < cast.rows && col < cast.cols};
  }

  __device__ void set(int row, uint2 codes) {
    words_[row][0] = codes.x;
    words_[row][1] = codes.y;
  }

  __device__ void store(const CastRef& to, int64_t row, int64_t col) const {
    if (to.by_rows != nullptr) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        *reinterpret_cast<uint2*>(to.by_rows + (row + i) * to.cols + col) = {words_[i][0],
                                                                             words_[i][1]};
      }
    }
    if (to.by_columns == nullptr) return;
    if (to.interleaved) {
      store_columns<true>(to.by_columns + col * to.rows + row, to.rows);
    } else {
      store_columns<false>(to.by_columns + col * to.rows + row, to.rows);
    }
  }

 private:
  template <bool Interleaved>
  __device__ void store_columns(uint8_t* first, int64_t stride) const {
#pragma unroll
    for (int j = 0; j < kCols; ++j) {
      const auto pair = [&](int index) {
        return __byte_perm(words_[Interleaved ? index : 2 * index][j / 4],
                           words_[Interleaved ? index + 8 : 2 * index + 1][j / 4],
                           0x40 + 0x11 * (j % 4));
      };
      const auto four = [&](int index) {
        return __byte_perm(pair(index), pair(index + 1), 0x5410);
      };
      *reinterpret_cast<uint4*>(first + j * stride) = {four(0), four(2), four(4), four(6)};
    }
  }

  uint32_t words_[kRows][2];
};

/// A kernel that works row by row leaves so many in shared memory, as FP8, and then stores them
/// together. Their transpose fills a 32-byte sector for each column.
inline constexpr int kStagedRows = 32;

inline bool fits_patches(const Tensor& like, const Fp8Tensor& cast) {
  return like.dtype() == DType::kBF16 && like.rows() % 16 == 0 &&
         rows_are_packed(like, cast.rows, cast.columns);
}

/// The whole block stores the staged rows, which start at `first`.
__device__ inline void store_staged(const CastRef& cast, const uint2* staged, int64_t first) {
  const auto packs = static_cast<int>(cast.cols / Patch::kCols);
  __syncthreads();
  for (auto index = static_cast<int>(threadIdx.x); index < 2 * packs;
       index += static_cast<int>(blockDim.x)) {
    const int row = index % 2 * Patch::kRows;
    if (first + row >= cast.rows) continue;
    Patch patch;
#pragma unroll
    for (int i = 0; i < Patch::kRows; ++i) patch.set(i, staged[(row + i) * packs + index / 2]);
    patch.store(cast, first + row, index / 2 * Patch::kCols);
  }
}

}  // namespace kiln::cuda
