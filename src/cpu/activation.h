#pragma once

#include "cpu/simd.h"
#include "ops/gelu.h"

namespace kiln::cpu {

[[gnu::always_inline]] inline float sigmoid(float x) { return 1 / (1 + simd_exp(-x)); }

/// silu(x), or else gelu(x) = x · (1 + tanh u) / 2 = x · σ(2u).
template <bool IsGelu>
[[gnu::always_inline]] inline float activation(float x) {
  return IsGelu ? x * sigmoid(2 * x * (kGeluLinear + kGeluCubic * x * x)) : x / (1 + simd_exp(-x));
}

template <bool IsGelu>
[[gnu::always_inline]] inline float activation_slope(float x) {
  if (!IsGelu) return sigmoid(x) * (1 + x * (1 - sigmoid(x)));
  const float s = sigmoid(2 * x * (kGeluLinear + kGeluCubic * x * x));
  return s + 2 * x * s * (1 - s) * (kGeluLinear + 3 * kGeluCubic * x * x);
}

}  // namespace kiln::cpu
