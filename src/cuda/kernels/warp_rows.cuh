// For kernels that give each row of a matrix a warp.
#pragma once

#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/reduce.cuh"

namespace kiln::cuda {

inline constexpr int kWarpRowThreads = 256;

inline Grid warp_for_each(int64_t rows) {
  return {ceil_div(rows, kWarpRowThreads / kWarp), kWarpRowThreads, 0, Start::kEarly};
}

/// The row of this thread's warp, which may lie beyond the last.
__device__ inline int64_t warp_row() { return thread_index() / kWarp; }

}  // namespace kiln::cuda
