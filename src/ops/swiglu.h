#pragma once

#include "ops/adapter.h"

namespace kiln {

/// y = silu(gate) · up, where each row of x is its gate followed by its up, and
/// silu(g) = g · σ(g) = g / (1 + e^(−g)). With `gelu`, each op here is GeGLU: the op Gelu's
/// function takes the place of silu.
struct Swiglu {
  static constexpr std::string_view kName = "swiglu";
  Tensor x, y;
  bool gelu = false;

  auto fields() { return std::array{in("x", x), out("y", y), setting("gelu", gelu)}; }
  static double flops() { return 0; }
};

/// dx is laid out like x: dgate = dy · up · σ(g) · (1 + g · (1 − σ(g))), and dup = dy · silu(g).
/// With `y` it forms the forward pass's result again, which then need not be kept. Here and in the
/// fused ops, dx may take the place of x.
struct SwigluBackward {
  static constexpr std::string_view kName = "swiglu_backward";
  Tensor dy{}, x{}, dx{}, y{};
  bool gelu = false;

  auto fields() {
    return std::array{in("dy", dy), in("x", x), out("dx", dx), optional(out("y", y)),
                      setting("gelu", gelu)};
  }
  static double flops() { return 0; }
};

/// pre = x · weightᵀ + left · rightᵀ; y = Swiglu(pre)
struct MatmulSwiglu {
  static constexpr std::string_view kName = "matmul_swiglu";
  Tensor x, weight;
  LowRankTerm term;
  Tensor pre, y;
  bool gelu = false;

  auto fields() {
    return std::array{in("x", x),      in("weight", weight), nested(term),
                      out("pre", pre), out("y", y),          setting("gelu", gelu)};
  }
  [[nodiscard]] double flops() const { return matmul_flops(pre.size(), x.cols()); }
  /// y is the product of two rounded values.
  [[nodiscard]] int roundings(std::string_view output) const {
    return output == "y" ? 2 * (1 + term.roundings()) : term.roundings();
  }
};

/// Back through a linear layer and the SwiGLU before it: SwigluBackward of dy · weight + left ·
/// right.
struct MatmulSwigluBackward {
  static constexpr std::string_view kName = "matmul_swiglu_backward";
  Tensor dy, weight;
  LowRankTerm term;
  Tensor pre, dpre, y;
  bool gelu = false;

  auto fields() {
    return std::array{in("dy", dy),         in("weight", weight), nested(term),
                      in("pre", pre),       out("dpre", dpre),    optional(out("y", y)),
                      setting("gelu", gelu)};
  }
  [[nodiscard]] double flops() const { return matmul_flops(dy.size(), weight.cols()); }
  [[nodiscard]] int roundings(std::string_view output) const {
    return output == "y" ? 0 : 1 + term.roundings();
  }
};

/// MatmulSwiglu in FP8. Its result is either y or the cast.
struct Fp8MatmulSwiglu {
  static constexpr std::string_view kName = "fp8_matmul_swiglu";
  Fp8Product product;
  LowRankTerm term;
  Tensor pre, y;
  Fp8Tensor cast;
  bool gelu = false;

  auto fields() {
    return std::array{nested(product),       nested(term), out("pre", pre),
                      optional(out("y", y)), nested(cast), setting("gelu", gelu)};
  }
  [[nodiscard]] double flops() const { return product.flops(); }
  [[nodiscard]] int roundings(std::string_view output) const {
    if (output == "pre") return term.roundings();
    return 2 * (1 + term.roundings()) + (Fp8Tensor::has(output) ? 1 : 0);
  }
};

/// MatmulSwigluBackward in FP8. Its result is either dpre or the cast.
struct Fp8MatmulSwigluBackward {
  static constexpr std::string_view kName = "fp8_matmul_swiglu_backward";
  Fp8Product product;
  LowRankTerm term;
  Tensor pre, dpre, y;
  Fp8Tensor cast;
  bool gelu = false;

  auto fields() {
    return std::array{
        nested(product),       nested(term), in("pre", pre),       optional(out("dpre", dpre)),
        optional(out("y", y)), nested(cast), setting("gelu", gelu)};
  }
  [[nodiscard]] double flops() const { return product.flops(); }
  [[nodiscard]] int roundings(std::string_view output) const {
    return output == "y" ? 0 : 1 + term.roundings() + (Fp8Tensor::has(output) ? 1 : 0);
  }
};

}  // namespace kiln
