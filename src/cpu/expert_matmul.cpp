#include "ops/expert_matmul.h"
#include "core/host_tensor.h"
#include "cpu/blas.h"
#include "cpu/dot_matmul.h"
#include "cpu/quantized_matmul.h"
#include "cpu/simd.h"

namespace kiln::cpu {
namespace {

/// Calls body(expert, its rows) for each expert.
template <class Body>
void for_each_group(const Groups& groups, const Body& body) {
  const int32_t* starts = groups.starts.as<int32_t>();
  for (int64_t e = 0; e < groups.count(); ++e) body(e, Span{starts[e], starts[e + 1] - starts[e]});
}

Tensor rows_of(const Tensor& matrix, Span rows) { return matrix.slice(rows.first, rows.count); }

Tensor matrix_of(const Tensor& stack, const Groups& groups, int64_t expert) {
  const int64_t rows = stack.rows() / groups.count();
  return stack.slice(expert * rows, rows);
}

/// Calls multiply(x, weight, y, whether to add to y) for each expert that has rows, and again for
/// its term.
template <class Multiply>
void for_each_product(const ExpertMatmul& op, const Multiply& multiply) {
  for_each_group(op.groups, [&](int64_t expert, Span rows) {
    if (rows.count == 0) return;
    const Tensor y = rows_of(op.y, rows);
    multiply(rows_of(op.x, rows), matrix_of(op.weight, op.groups, expert), y, false);
    if (op.term)
      multiply(rows_of(op.term.left, rows), matrix_of(op.term.right, op.groups, expert), y, true);
    if (op.factor == 1) return;
    for (float& value : elements<float>(y)) value *= op.factor;
  });
}

void multiply_by_blas(const ExpertMatmul& op) {
  for_each_product(op, [&](const Tensor& x, const Tensor& weight, const Tensor& y, bool add) {
    multiply({.a = x,
              .b = weight,
              .out = y,
              .b_transposed = !op.is_gradient,
              .addend = add ? y : Tensor()});
  });
}

bool by_blas(Call& call, const ExpertMatmul& op) {
  if (op.weight.dtype() != DType::kF32) return false;
  if (!call.dry()) multiply_by_blas(op);
  return true;
}

bool by_dots(Call& call, const ExpertMatmul& op) {
  if (call.dry()) return true;
  for_each_product(op, [](const Tensor& x, const Tensor& weight, const Tensor& y, bool add) {
    dot_matmul({x, weight, {}, y, add});
  });
  return true;
}

bool quantized_experts_by_dots(Call& call, const QuantizedExpertMatmul& op) {
  const ExpertMatmul& plain = op.plain;
  const Tensor scratch = call.scratch(plain.x.shape());
  if (call.dry()) return true;
  const int64_t size = op.weights.size() / plain.groups.count();
  for_each_group(plain.groups, [&](int64_t expert, Span rows) {
    if (rows.count == 0) return;
    const Tensor y = rows_of(plain.y, rows);
    dot_matmul({{rows_of(plain.x, rows), {}, {}, y}, op.weights.slice(expert * size, size)},
               scratch.as<float>());
    if (plain.term)
      dot_matmul({rows_of(plain.term.left, rows),
                  matrix_of(plain.term.right, plain.groups, expert),
                  {},
                  y,
                  true});
  });
  return true;
}

/// FP8 by conversion, as in fp8.cpp.
bool in_fp8(Call& call, const Fp8ExpertMatmul& op) {
  if (call.dry()) return true;
  const Fp8Product& product = op.product;
  const auto unscaled = [](const Tensor& codes, const Tensor& scale) {
    Tensor values = plus(codes, 0);
    for (float& value : elements<float>(values))
      value *= static_cast<const Fp8Scale*>(scale.data())->inverse;
    return values;
  };
  const Tensor b = unscaled(product.b, product.b_scale);
  multiply_by_blas({unscaled(product.a, product.a_scale), op.is_gradient ? transposed(b) : b,
                    op.term, op.groups, op.y, op.is_gradient});
  return true;
}

bool weight_grad(Call& call, const ExpertWeightGrad& op) {
  if (call.dry()) return true;
  for_each_group(op.groups, [&](int64_t expert, Span rows) {
    const Tensor dweight = matrix_of(op.dweight, op.groups, expert);
    if (rows.count > 0) {
      multiply(gemm_of(
          MatmulWeightGrad{rows_of(op.dy, rows), rows_of(op.x, rows), dweight, op.accumulate}));
    } else if (!op.accumulate) {
      std::ranges::fill(elements<float>(dweight), 0.0F);
    }
  });
  return true;
}

bool bias_grad(Call& call, const ExpertBiasGrad& op) {
  if (call.dry()) return true;
  const int64_t cols = op.dy.cols();
  if (!op.accumulate) std::ranges::fill(elements<float>(op.dbias), 0.0F);
  for_each_group(op.groups, [&](int64_t expert, Span rows) {
    for (int64_t row = rows.first; row < rows.end(); ++row)
      add_to(op.dbias.as<float>() + expert * cols, op.dy.as<float>() + row * cols, cols);
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu,
                 {variant("cpu", by_blas, {"granule", "left", "right", "factor", "is_gradient"}),
                  variant("dot", by_dots, {"granule", "left", "right", "factor"}),
                  variant("dot", quantized_experts_by_dots,
                          {"no weight", "format", "granule", "left", "right"}, Use::kOnRequest),
                  variant("cpu", in_fp8, {"granule", "left", "right", "is_gradient"}),
                  variant("cpu", weight_grad, {"granule", "accumulate"}),
                  variant("cpu", bias_grad, {"granule", "accumulate"})});
});

}  // namespace
}  // namespace kiln::cpu
