// The delta rule a token at a time, with a block for a head.
#pragma once

#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/reduce.cuh"
#include "ops/delta_net.h"

namespace kiln::cuda {

inline constexpr int kDeltaSize = DeltaShape::kLargestHead;
inline constexpr int kDeltaThreads = 4 * kDeltaSize;

/// A head of queries, keys or values in shared memory, with zeros past its end.
struct alignas(16) DeltaVector {
  float at[kDeltaSize];
};

/// A head's Sᵀ, or its gradient, in a block's registers. Four lanes share a row.
struct DeltaState {
  static constexpr int kHeld = kDeltaSize / 4;
  float at[kHeld]{};

  __device__ static int row() { return static_cast<int>(threadIdx.x / 4); }
  __device__ static int col(int i) {
    return i / 4 * 16 + static_cast<int>(threadIdx.x % 4) * 4 + i % 4;
  }

  /// Calls body(i, the vector's element in the column of element i).
  template <class Body>
  __device__ static void for_each(const DeltaVector& vector, const Body& body) {
#pragma unroll
    for (int first = 0; first < kHeld; first += 4) {
      const auto four = Pack<float, 4>::load(vector.at + col(first));
#pragma unroll
      for (int i = 0; i < 4; ++i) body(first + i, four[i]);
    }
  }

  /// Of the thread's row.
  [[nodiscard]] __device__ float dot(const DeltaVector& vector) const {
    float sums[4]{};
    for_each(vector, [&](int i, float value) { sums[i % 4] += at[i] * value; });
    return warp_reduce<Add, 4>((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

  /// row ← kept · row + factor · vector
  __device__ void add(float kept, float factor, const DeltaVector& vector) {
    for_each(vector, [&](int i, float value) { at[i] = fmaf(kept, at[i], factor * value); });
  }
};

/// What a block needs for one head at one token.
struct DeltaToken {
  DeltaVector q, k, v;
  float decay, beta;

  __device__ void update(DeltaState& state) const {
    state.add(decay, beta * (v.at[DeltaState::row()] - decay * state.dot(k)), k);
  }

  /// Threads fill the vectors, one after the other. This is the thread's element, or null.
  [[nodiscard]] __device__ float* own_element() {
    const unsigned part = threadIdx.x / kDeltaSize;
    DeltaVector& of_kv = part == 1 ? k : v;
    return part < 3 ? (part == 0 ? q : of_kv).at + threadIdx.x % kDeltaSize : nullptr;
  }
  /// That element's column in qkv, or −1.
  __device__ static int64_t own_column(const DeltaShape& s, int64_t head) {
    const unsigned part = threadIdx.x / kDeltaSize;
    const int64_t i = threadIdx.x % kDeltaSize;
    if (part < 2) return i < s.key_size ? s.query_column(head) + part * s.key_width() + i : -1;
    return part == 2 && i < s.value_size ? s.value_column(head) + i : -1;
  }
};

}  // namespace kiln::cuda
