#pragma once

// Products of 64-row tiles by `mma.sync`, for a block of four warps.

#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/reduce.cuh"

namespace kiln::cuda {

inline constexpr int kMmaTile = 64;
inline constexpr int kMmaThreads = 128;

/// 64 rows of a bf16 matrix in shared memory.
template <int Cols>
struct MmaTile {
  bf16 at[kMmaTile][Cols + 8];  ///< With the padding, eight rows in turn lie in different banks.

  /// Starts to copy the rows from `first` on. Those from `end` on become zeros.
  __device__ void fetch(const bf16* matrix, int64_t stride, int first, int end) {
#pragma unroll
    for (int i = 0; i < kMmaTile * Cols / 8 / kMmaThreads; ++i) {
      const int pack = i * kMmaThreads + static_cast<int>(threadIdx.x);
      const int row = pack / (Cols / 8);
      const int col = pack % (Cols / 8) * 8;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address(row, col)),
                   "l"(matrix + min(first + row, end - 1) * stride + col),
                   "r"(first + row < end ? 16 : 0)
                   : "memory");
    }
  }

  /// Four 8 × 8 matrices. Each lane names one of their 32 rows.
  template <bool Transposed>
  __device__ uint4 load(int row, int col) const {
    uint4 r;
    if constexpr (Transposed) {  // NOLINT(bugprone-branch-clone): it does not compare the PTX.
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
                   : "r"(address(row, col)));
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
                   : "r"(address(row, col)));
    }
    return r;
  }

  [[nodiscard]] __device__ uint32_t address(int row, int col) const {
    return shared_address(&at[row][col]);
  }
};

/// Waits until all of the block's fetches have arrived.
__device__ inline void await_tiles() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

/// A warp's 16 rows of a tile, in fp32. A thread has two rows, and two of every eight columns.
template <int Cols>
struct Strip {
  float at[Cols / 8][4]{};

  __device__ static int lane() { return static_cast<int>(threadIdx.x % kWarp); }
  __device__ static int first_row() { return static_cast<int>(threadIdx.x / kWarp * 16); }
  /// In the tile. `half` is 0 or 1.
  __device__ static int row(int half) { return first_row() + lane() / 4 + 8 * half; }

  /// Calls `body(value, half, col)` for each of the thread's elements.
  template <class Body>
  __device__ void for_each(const Body& body) {
#pragma unroll
    for (int j = 0; j < Cols / 8; ++j) {
#pragma unroll
      for (int e = 0; e < 4; ++e) body(at[j][e], e / 2, 8 * j + lane() % 4 * 2 + e % 2);
    }
  }
  /// Calls `body(value, other's value, half, col)` likewise.
  template <class Body>
  __device__ void for_each(const Strip& other, const Body& body) {
#pragma unroll
    for (int j = 0; j < Cols / 8; ++j) {
#pragma unroll
      for (int e = 0; e < 4; ++e)
        body(at[j][e], other.at[j][e], e / 2, 8 * j + lane() % 4 * 2 + e % 2);
    }
  }

  /// Adds the dot products of the warp's rows of `a` with all rows of `b`.
  template <int Depth>
  __device__ void add_dots(const MmaTile<Depth>& a, const MmaTile<Depth>& b) {
#pragma unroll
    for (int k = 0; k < Depth; k += 16) {
      const uint4 left = a.template load<false>(first_row() + lane() % 16, k + lane() / 16 * 8);
#pragma unroll
      for (int j = 0; j < Cols / 8; j += 2) {
        add_pair(
            j, left,
            b.template load<false>(8 * j + lane() % 8 + lane() / 16 * 8, k + lane() / 8 % 2 * 8));
      }
    }
  }

  /// Adds weights · b, with the weights rounded to bf16.
  __device__ void add_mix(const Strip<kMmaTile>& weights, const MmaTile<Cols>& b) {
#pragma unroll
    for (int k = 0; k < kMmaTile / 8; k += 2) {
      const auto& low = weights.at[k];
      const auto& high = weights.at[k + 1];
      const uint4 left{to_bf16_pair(low[0], low[1]), to_bf16_pair(low[2], low[3]),
                       to_bf16_pair(high[0], high[1]), to_bf16_pair(high[2], high[3])};
#pragma unroll
      for (int j = 0; j < Cols / 8; j += 2)
        add_pair(j, left, b.template load<true>(8 * k + lane() % 16, 8 * j + lane() / 16 * 8));
    }
  }

  /// To the rows from `first` on, as far as `end`.
  __device__ void store(bf16* matrix, int64_t stride, int first, int end) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (first + row(half) >= end) continue;
      auto* pairs = reinterpret_cast<uint32_t*>(matrix + (first + row(half)) * stride);
#pragma unroll
      for (int j = 0; j < Cols / 8; ++j)
        pairs[4 * j + lane() % 4] = to_bf16_pair(at[j][2 * half], at[j][2 * half + 1]);
    }
  }

 private:
  __device__ void add_pair(int j, const uint4& a, const uint4& b) {
    add_product(at[j], a, b.x, b.y);
    add_product(at[j + 1], a, b.z, b.w);
  }
  __device__ static void add_product(float (&sum)[4], const uint4& a, uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
  }
};

}  // namespace kiln::cuda
