#pragma once

#include "cuda/kernels/pack.cuh"

namespace kiln::cuda {

/// SwiGLU at one gate and its value, for results of type T.
template <class T>
class SwigluPoint {
 public:
  __device__ SwigluPoint(float gate, float up) : gate_(gate), up_(up), sigmoid_(sigmoid(gate)) {}

  [[nodiscard]] __device__ float y() const { return gate_ * sigmoid_ * up_; }
  [[nodiscard]] __device__ float dgate(float dy) const {
    return dy * up_ * sigmoid_ * fmaf(gate_, 1 - sigmoid_, 1);
  }
  [[nodiscard]] __device__ float dup(float dy) const { return dy * (gate_ * sigmoid_); }

 private:
  /// For bf16, the hardware's 2ˣ and reciprocal, whose errors are far below bf16's rounding.
  __device__ static float sigmoid(float x) {
    if (std::is_same_v<T, float>) return 1 / (1 + expf(-x));
    float result = 1 + fast_exp2(-kLog2E * x);
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(result));
    return result;
  }

  float gate_, up_, sigmoid_;
};

}  // namespace kiln::cuda
