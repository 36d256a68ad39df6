#pragma once

#include "ops/op.h"

namespace kiln {

/// y = (skip + rms(x) · weight) · multiplier, for a norm that follows a branch. `weight`, `rstd`
/// and the one number of `multiplier` are fp32. LayerNormBackward gives the gradient of x.
struct NormAdd {
  static constexpr std::string_view kName = "norm_add";
  Tensor x{}, skip{}, weight{}, multiplier{}, y{}, rstd{};
  float epsilon = 0;

  auto fields() {
    return std::array{in("x", x),
                      in("skip", skip),
                      in("weight", weight),
                      optional(in("multiplier", multiplier)),
                      out("y", y),
                      out("rstd", rstd),
                      setting("epsilon", epsilon)};
  }
  static double flops() { return 0; }
};

}  // namespace kiln
