#pragma once

#include "ops/op.h"

namespace kiln {

/// y = factor · multiplier · x + addend + offset, rounded once. y may be x or the addend.
/// `multiplier` is one fp32.
struct ScaleAdd {
  static constexpr std::string_view kName = "scale_add";
  Tensor x{}, addend{}, y{};
  float factor = 1;
  float offset = 0;
  Tensor multiplier{};

  auto fields() {
    return std::array{in("x", x),
                      optional(in("addend", addend)),
                      out("y", y),
                      setting("factor", factor != 1),
                      setting("offset", offset),
                      optional(in("multiplier", multiplier))};
  }
  static double flops() { return 0; }
};

}  // namespace kiln
