#pragma once

#include <type_traits>
#include "cuda/kernels/pack.cuh"
#include "ops/gelu.h"

namespace kiln::cuda {

/// For results in bf16, the hardware's 2ˣ and reciprocal, whose errors are far below its rounding.
template <class T>
__device__ float sigmoid_for(float x) {
  if (std::is_same_v<T, float>) return 1 / (1 + expf(-x));
  float result = 1 + fast_exp2(-kLog2E * x);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(result));
  return result;
}

/// tanh(logit / cap). The hardware's own tanh errs by 2⁻¹¹, which the cap would magnify.
template <class T>
__device__ float capped_share(float logit, float inverse_cap) {
  return std::is_same_v<T, float> ? tanhf(logit * inverse_cap)
                                  : fmaf(2, sigmoid_for<T>(logit * (2 * inverse_cap)), -1);
}

/// SwiGLU or GeGLU at one gate and its value, for results of type T. Both silu(x) and gelu(x) are
/// x · σ(u), with u = x for the one and a cubic for the other.
template <class T, bool IsGelu = false>
class SwigluPoint {
 public:
  __device__ SwigluPoint(float gate, float up)
      : gate_(gate),
        up_(up),
        sigmoid_(sigmoid_for<T>(IsGelu ? gate * fmaf(2 * kGeluCubic, gate * gate, 2 * kGeluLinear)
                                       : gate)) {}

  [[nodiscard]] __device__ float y() const { return gate_ * sigmoid_ * up_; }
  [[nodiscard]] __device__ float dgate(float dy) const {
    const float x_du =
        IsGelu ? gate_ * fmaf(6 * kGeluCubic, gate_ * gate_, 2 * kGeluLinear) : gate_;
    return dy * up_ * sigmoid_ * fmaf(x_du, 1 - sigmoid_, 1);
  }
  [[nodiscard]] __device__ float dup(float dy) const { return dy * (gate_ * sigmoid_); }

 private:
  float gate_, up_, sigmoid_;
};

}  // namespace kiln::cuda
