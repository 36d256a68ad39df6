#pragma once

#include "ops/op.h"

namespace kiln {

/// y = x, rounded to nearest in y's dtype.
struct Convert {
  static constexpr std::string_view kName = "convert";
  Tensor x, y;

  auto fields() { return std::array{in("x", x), out("y", y)}; }
  static double flops() { return 0; }
};

}  // namespace kiln
