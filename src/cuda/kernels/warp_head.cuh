#pragma once

#include "cuda/kernels/reduce.cuh"
#include "cuda/kernels/swiglu.cuh"
#include "ops/delta_shape.h"

namespace kiln::cuda {

/// One of DeltaNet's heads in one warp. A lane has four channels in a row, or zeros past the end.
template <class T, bool Packed>
struct WarpHead {
  static constexpr int kW = DeltaShape::kLargestHead / kWarp;
  using P = Pack<T, kW>;

  __device__ static int first() { return kW * lane_index(); }

  [[nodiscard]] __device__ P load(const T* head) const {
    if constexpr (Packed) {
      return first() < size ? P::load(head + first()) : P{};
    } else {
      Floats<kW> values;
#pragma unroll
      for (int i = 0; i < kW; ++i)
        values[i] = first() + i < size ? static_cast<float>(head[first() + i]) : 0;
      return P::of(values);
    }
  }

  __device__ void store(const Floats<kW>& values, T* head) const {
    if constexpr (Packed) {
      if (first() < size) P::of(values).store(head + first());
    } else {
#pragma unroll
      for (int i = 0; i < kW; ++i) {
        if (first() + i < size) head[first() + i] = values[i];
      }
    }
  }

  /// Over the whole head.
  __device__ static float dot(const Floats<kW>& a, const Floats<kW>& b) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kW; ++i) sum += a[i] * b[i];
    return warp_reduce<Add>(sum);
  }

  int size;
};

/// Calls `body(T{}, std::bool_constant<Packed>{})` for the heads in these tensors.
template <class Body, class... Tensors>
void dispatch_heads(const DeltaShape& shape, const Body& body, const Tensor& first,
                    const Tensors&... rest) {
  const bool packed =
      (shape.key_size | shape.value_size | shape.width()) % 4 == 0 && all_aligned(first, rest...);
  dispatch(first.dtype(), [&](auto value) {
    packed ? body(value, std::true_type()) : body(value, std::false_type());
  });
}

}  // namespace kiln::cuda
