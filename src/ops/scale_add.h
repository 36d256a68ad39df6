#pragma once

#include "ops/op.h"

namespace kiln {

/// y = factor · x + addend, rounded once. y may be x.
struct ScaleAdd {
  static constexpr std::string_view kName = "scale_add";
  Tensor x{}, addend{}, y{};
  float factor = 1;

  auto fields() {
    return std::array{in("x", x), optional(in("addend", addend)), out("y", y),
                      setting("factor", factor != 1)};
  }
  static double flops() { return 0; }
};

}  // namespace kiln
