#pragma once

#include "ops/op.h"

namespace kiln {

/// norm (one fp32) = √(Σ x²)
struct GlobalNorm {
  static constexpr std::string_view kName = "global_norm";
  Tensor x, norm;

  auto fields() { return std::array{in("x", x), out("norm", norm)}; }
  static double flops() { return 0; }
};

}  // namespace kiln
