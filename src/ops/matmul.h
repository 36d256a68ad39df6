#pragma once

#include "ops/op.h"

namespace kiln {

/// y = x · weightᵀ + bias, with weight (outputs, inputs). With no bias, y may be fp32.
/// On the CPU, where all else is fp32, the weight may be bf16.
struct Matmul {
  static constexpr std::string_view kName = "matmul";
  Tensor x, weight, bias, y;
  bool accumulate = false;

  auto fields() {
    return std::array{in("x", x), in("weight", weight), optional(in("bias", bias)),
                      out("y", y, accumulate), setting("accumulate", accumulate)};
  }
  [[nodiscard]] double flops() const { return matmul_flops(y.size(), x.cols()); }
};

/// dx = dy · weight
struct MatmulInputGrad {
  static constexpr std::string_view kName = "matmul_dinput";
  Tensor dy, weight, dx;
  bool accumulate = false;

  auto fields() {
    return std::array{in("dy", dy), in("weight", weight), out("dx", dx, accumulate),
                      setting("accumulate", accumulate)};
  }
  [[nodiscard]] double flops() const { return matmul_flops(dx.size(), dy.cols()); }
};

/// dweight = dyᵀ · x
struct MatmulWeightGrad {
  static constexpr std::string_view kName = "matmul_dweight";
  Tensor dy, x, dweight;
  bool accumulate = false;

  auto fields() {
    return std::array{in("dy", dy), in("x", x), out("dweight", dweight, accumulate),
                      setting("accumulate", accumulate)};
  }
  [[nodiscard]] double flops() const { return matmul_flops(dweight.size(), x.rows()); }
};

/// dbias = Σ_rows dy
struct BiasGrad {
  static constexpr std::string_view kName = "bias_gradient";
  Tensor dy, dbias;
  bool accumulate = false;

  auto fields() {
    return std::array{in("dy", dy), out("dbias", dbias, accumulate),
                      setting("accumulate", accumulate)};
  }
  static double flops() { return 0; }
};

}  // namespace kiln
