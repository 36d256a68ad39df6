#pragma once

#include "cuda/kernels/pack.cuh"
#include "ops/gelu.h"

namespace kiln::cuda {

/// For bf16, the hardware's tanh: its error, 2⁻¹¹, is an eighth of bf16's rounding.
template <class T>
__device__ float tanh_for(float x) {
  if constexpr (std::is_same_v<T, float>) {
    return tanhf(x);
  } else {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  }
}

template <class T>
__device__ float gelu(float x) {
  const float half = 0.5F * x;
  return fmaf(half, tanh_for<T>(x * fmaf(kGeluCubic, x * x, kGeluLinear)), half);
}

/// gelu′(x) = (1 + t)/2 + x/2 · (1 − t²) · u′, with t = tanh(u).
template <class T>
__device__ float gelu_slope(float x) {
  const float square = x * x;
  const float t = tanh_for<T>(x * fmaf(kGeluCubic, square, kGeluLinear));
  const float half_x_du = x * fmaf(1.5F * kGeluCubic, square, 0.5F * kGeluLinear);
  return fmaf(half_x_du, fmaf(-t, t, 1), fmaf(0.5F, t, 0.5F));
}

}  // namespace kiln::cuda
