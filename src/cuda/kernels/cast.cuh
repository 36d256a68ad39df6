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

/// A thread's 16 rows of 8 columns. That is enough to write both layouts from registers.
template <DType Format>
class Patch {
 public:
  static constexpr int kRows = 16;
  static constexpr int kCols = 8;

  __device__ void set(int row, const Floats<kCols>& values, float factor) {
#pragma unroll
    for (int j = 0; j < kCols; j += 4) {
      words_[row][j / 4] =
          __byte_perm(to_fp8_pair<Format>(values[j] * factor, values[j + 1] * factor),
                      to_fp8_pair<Format>(values[j + 2] * factor, values[j + 3] * factor), 0x5410);
    }
#pragma unroll
    for (int j = 0; j < kCols; ++j) largest_ = fmaxf(largest_, fabsf(values[j]));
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

  [[nodiscard]] __device__ float largest() const { return largest_; }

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
  float largest_ = 0;
};

/// A kernel that works row by row leaves so many in shared memory, and then casts them together.
/// Their transpose fills a 32-byte sector for each column.
inline constexpr int kStagedRows = 32;

inline bool fits_patches(const Tensor& like, const Fp8Tensor& cast) {
  return like.dtype() == DType::kBF16 && like.rows() % 16 == 0 &&
         rows_are_packed(like, cast.rows, cast.columns);
}

/// The whole block casts the staged rows, which start at `first`. Returns the thread's largest.
template <DType Format>
__device__ float cast_staged(const CastRef& cast, const bf16* staged, int64_t first) {
  using P = Patch<Format>;
  const auto cols = static_cast<int>(cast.cols);
  const float factor = cast.scale->factor;
  float largest = 0;
  __syncthreads();
  for (auto index = static_cast<int>(threadIdx.x); index < 2 * cols / P::kCols;
       index += static_cast<int>(blockDim.x)) {
    const int row = index % 2 * P::kRows;
    const int col = index / 2 * P::kCols;
    if (first + row >= cast.rows) continue;
    P patch;
#pragma unroll
    for (int i = 0; i < P::kRows; ++i)
      patch.set(i, Pack<bf16, P::kCols>::load(staged + (row + i) * cols + col).floats(), factor);
    patch.store(cast, first + row, col);
    largest = fmaxf(largest, patch.largest());
  }
  return largest;
}

}  // namespace kiln::cuda
