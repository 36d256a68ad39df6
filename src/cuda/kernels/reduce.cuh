#pragma once

// Reductions in a fixed order, so that results repeat. All threads get the result.

#include <cuda_runtime.h>

namespace kiln::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffffU;

__device__ inline int lane_index() { return static_cast<int>(threadIdx.x % kWarp); }

struct Add {
  static constexpr float kNeutral = 0;
  __device__ float operator()(float a, float b) const { return a + b; }
};
struct Max {
  static constexpr float kNeutral = -3.4e38F;  // Finite, so that it can be subtracted from itself.
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

/// Over each aligned group of `Lanes` lanes.
template <class Combine, int Lanes = kWarp>
__device__ float warp_reduce(float value) {
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2) {
    value = Combine{}(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

/// The block must be whole warps.
template <class Combine>
__device__ float block_reduce(float value) {
  __shared__ float of_warp[kWarp];
  const unsigned lane = threadIdx.x % kWarp;
  value = warp_reduce<Combine>(value);
  if (lane == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = warp_reduce<Combine>(lane < blockDim.x / kWarp ? of_warp[lane] : Combine::kNeutral);
  __syncthreads();  // The next call writes `of_warp` again.
  return value;
}

/// Waits for `threads` threads that name the same barrier. Barrier 0 is __syncthreads's.
__device__ inline void named_barrier(unsigned id, unsigned threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
/// Counts towards those threads, and goes on.
__device__ inline void arrive_at_barrier(unsigned id, unsigned threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

}  // namespace kiln::cuda
