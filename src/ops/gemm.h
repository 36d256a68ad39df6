#pragma once

#include "ops/op.h"

namespace kiln {

/// The one form behind the matmul ops: out (m, n) = A (m, k) · B (k, n) + bias, all row-major.
struct Gemm {
  Tensor a, b, out;
  Tensor bias{};
  bool a_transposed = false;  ///< `a` holds Aᵀ.
  bool b_transposed = false;
  bool accumulate = false;

  [[nodiscard]] int64_t m() const { return out.rows(); }
  [[nodiscard]] int64_t n() const { return out.cols(); }
  [[nodiscard]] int64_t k() const { return a.size() / m(); }
};

inline Gemm gemm_of(const Linear& op) {
  return {.a = op.x, .b = op.weight, .out = op.y, .bias = op.bias, .b_transposed = true};
}
inline Gemm gemm_of(const LinearInputGrad& op) {
  return {.a = op.dy, .b = op.weight, .out = op.dx};
}
inline Gemm gemm_of(const LinearWeightGrad& op) {
  return {
      .a = op.dy, .b = op.x, .out = op.dweight, .a_transposed = true, .accumulate = op.accumulate};
}

}  // namespace kiln
