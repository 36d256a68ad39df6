// Matmuls in which each group of rows has its own matrix. The E matrices are stacked, so a weight
// is (E · outputs, inputs). Rows after the last group are neither read nor written.
#pragma once

#include "ops/expert_rows.h"
#include "ops/swiglu.h"

namespace kiln {

/// y = factor · (x · weightᵀ + left · rightᵀ), or with `is_gradient` factor · (x · weight + left ·
/// right). On the CPU, where all else is fp32, a forward pass's weight may be bf16.
struct ExpertMatmul {
  static constexpr std::string_view kName = "expert_matmul";
  Tensor x, weight;
  LowRankTerm term;
  Groups groups;
  Tensor y;
  bool is_gradient = false;
  float factor = 1;

  auto fields() {
    return std::array{in("x", x),
                      in("weight", weight),
                      nested(term),
                      nested(groups),
                      patched("y", y),
                      setting("is_gradient", is_gradient),
                      setting("factor", factor != 1)};
  }
  [[nodiscard]] double flops() const { return matmul_flops(y.size(), x.cols()); }
};

/// ExpertMatmul in FP8. With `is_gradient`, the product's b is the transpose of the whole stack.
struct Fp8ExpertMatmul {
  static constexpr std::string_view kName = "fp8_expert_matmul";
  Fp8Product product;
  LowRankTerm term;
  Groups groups;
  Tensor y;
  bool is_gradient = false;

  auto fields() {
    return std::array{nested(product), nested(term), nested(groups), patched("y", y),
                      setting("is_gradient", is_gradient)};
  }
  [[nodiscard]] double flops() const { return matmul_flops(y.size(), product.a.cols()); }
};

/// Each expert's dweight = dyᵀ · x over its rows, of which the idle ones must be zeros in one of
/// the two.
struct ExpertWeightGrad {
  static constexpr std::string_view kName = "expert_dweight";
  Tensor dy, x;
  Groups groups;
  Tensor dweight;
  bool accumulate = false;

  auto fields() {
    return std::array{in("dy", dy), in("x", x), nested(groups), out("dweight", dweight, accumulate),
                      setting("accumulate", accumulate)};
  }
  [[nodiscard]] double flops() const { return matmul_flops(dy.size(), x.cols()); }
};

/// Each expert's row of dbias = Σ dy over its rows.
struct ExpertBiasGrad {
  static constexpr std::string_view kName = "expert_bias_gradient";
  Tensor dy;
  Groups groups;
  Tensor dbias;
  bool accumulate = false;

  auto fields() {
    return std::array{in("dy", dy), nested(groups), out("dbias", dbias, accumulate),
                      setting("accumulate", accumulate)};
  }
  static double flops() { return 0; }
};

}  // namespace kiln
