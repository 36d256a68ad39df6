#pragma once

#include "ops/op.h"

namespace kiln {

/// y = silu(gate) · up, where each row of x is its gate followed by its up, and
/// silu(g) = g · σ(g) = g / (1 + e^(−g)).
struct Swiglu {
  static constexpr std::string_view kName = "swiglu";
  Tensor x, y;

  auto fields() { return std::array{in("x", x), out("y", y)}; }
  static double flops() { return 0; }
};

/// dx is laid out like x: dgate = dy · up · σ(g) · (1 + g · (1 − σ(g))), and dup = dy · silu(g).
struct SwigluBackward {
  static constexpr std::string_view kName = "swiglu_backward";
  Tensor dy, x, dx;

  auto fields() { return std::array{in("dy", dy), in("x", x), out("dx", dx)}; }
  static double flops() { return 0; }
};

}  // namespace kiln
