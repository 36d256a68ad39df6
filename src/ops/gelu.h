#pragma once

#include "ops/fp8.h"

namespace kiln {

// gelu(x) = x/2 · (1 + tanh(x · (kGeluLinear + kGeluCubic · x²)))
inline constexpr float kGeluLinear = 0.7978845608028654F;  // √(2/π)
inline constexpr float kGeluCubic = 0.044715F * kGeluLinear;

/// y = gelu(x), in the tanh form.
struct Gelu {
  static constexpr std::string_view kName = "gelu";
  Tensor x, y;

  auto fields() { return std::array{in("x", x), out("y", y)}; }
  static double flops() { return 0; }
};

/// dx = dy · gelu′(x). dx may be dy.
struct GeluBackward {
  static constexpr std::string_view kName = "gelu_backward";
  Tensor dy, x, dx;

  auto fields() { return std::array{in("dy", dy), in("x", x), out("dx", dx)}; }
  static double flops() { return 0; }
};

/// pre = x · weightᵀ + bias; y = gelu(pre)
struct MatmulGelu {
  static constexpr std::string_view kName = "matmul_gelu";
  Tensor x, weight, bias, pre, y;

  auto fields() {
    return std::array{in("x", x), in("weight", weight), in("bias", bias), out("pre", pre),
                      out("y", y)};
  }
  [[nodiscard]] double flops() const { return matmul_flops(y.size(), x.cols()); }
  static int roundings(std::string_view output) { return output == "y" ? 1 : 0; }
};

/// Back through a linear layer and the GELU before it: dpre = (dy · weight) · gelu′(pre), and
/// dbias = Σ_rows dpre.
struct MatmulGeluBackward {
  static constexpr std::string_view kName = "matmul_gelu_backward";
  Tensor dy, weight, pre, dpre, dbias;
  bool accumulate = false;

  auto fields() {
    return std::array{in("dy", dy),
                      in("weight", weight),
                      in("pre", pre),
                      out("dpre", dpre),
                      out("dbias", dbias, accumulate),
                      setting("accumulate", accumulate)};
  }
  [[nodiscard]] double flops() const { return matmul_flops(dpre.size(), dy.cols()); }
  static int roundings(std::string_view output) { return output == "dbias" ? 2 : 1; }
};

/// MatmulGelu, with y as a cast.
struct Fp8MatmulGelu {
  static constexpr std::string_view kName = "fp8_matmul_gelu";
  Fp8Product product;
  Tensor bias, pre;
  Fp8Tensor cast;

  auto fields() {
    return std::array{nested(product), in("bias", bias), out("pre", pre), nested(cast)};
  }
  [[nodiscard]] double flops() const { return product.flops(); }
  static int roundings(std::string_view output) { return Fp8Tensor::has(output) ? 2 : 0; }
};

/// MatmulGeluBackward, with dpre as a cast.
struct Fp8MatmulGeluBackward {
  static constexpr std::string_view kName = "fp8_matmul_gelu_backward";
  Fp8Product product;
  Tensor pre, dbias;
  Fp8Tensor cast;
  bool accumulate = false;

  auto fields() {
    return std::array{nested(product), in("pre", pre), out("dbias", dbias, accumulate),
                      nested(cast), setting("accumulate", accumulate)};
  }
  [[nodiscard]] double flops() const { return product.flops(); }
  static int roundings(std::string_view /*output*/) { return 2; }
};

}  // namespace kiln
