#pragma once

#include "ops/fp8.h"
#include "ops/matmul.h"

namespace kiln {

/// The one form behind the matmul ops, all row-major:
/// out (m, n) = factor · A (m, k) · B (k, n) + addend_factor · addend + bias.
struct Gemm {
  Tensor a, b, out;
  Tensor bias{};
  bool a_transposed = false;  ///< `a` holds Aᵀ.
  bool b_transposed = false;
  int64_t batches = 1;  ///< Each tensor but the bias holds this many matrices.
  float factor = 1;
  Tensor addend{};  ///< It may be `out`, with a factor of 1, and must be if there is a bias.
  float addend_factor = 1;
  Tensor a_scale{}, b_scale{};  ///< With FP8 operands.

  [[nodiscard]] int64_t m() const { return out.rows() / batches; }
  [[nodiscard]] int64_t n() const { return out.cols(); }
  [[nodiscard]] int64_t k() const { return a.size() / out.rows(); }
};

inline Gemm gemm_of(const Matmul& op) {
  return {.a = op.x,
          .b = op.weight,
          .out = op.y,
          .bias = op.bias,
          .b_transposed = true,
          .addend = op.accumulate ? op.y : Tensor()};
}
inline Gemm gemm_of(const MatmulInputGrad& op) {
  return {.a = op.dy, .b = op.weight, .out = op.dx, .addend = op.accumulate ? op.dx : Tensor()};
}
inline Gemm gemm_of(const MatmulWeightGrad& op) {
  return {.a = op.dy,
          .b = op.x,
          .out = op.dweight,
          .a_transposed = true,
          .addend = op.accumulate ? op.dweight : Tensor()};
}
inline Gemm gemm_of(const Fp8Matmul& op) {
  return {.a = op.product.a,
          .b = op.product.b,
          .out = op.y,
          .bias = op.bias,
          .b_transposed = true,
          .addend = op.accumulate ? op.y : Tensor(),
          .a_scale = op.product.a_scale,
          .b_scale = op.product.b_scale};
}

}  // namespace kiln
