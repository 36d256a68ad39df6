#pragma once

#include "ops/op.h"

namespace kiln {

/// y = x · σ(logit), with one fp32 logit for each row.
struct GateRows {
  static constexpr std::string_view kName = "gate_rows";
  Tensor x, logits, y;

  auto fields() { return std::array{in("x", x), in("logits", logits), out("y", y)}; }
  static double flops() { return 0; }
};

/// dlogits is in the working precision.
struct GateRowsBackward {
  static constexpr std::string_view kName = "gate_rows_backward";
  Tensor dy, x, logits, dx, dlogits;

  auto fields() {
    return std::array{in("dy", dy), in("x", x), in("logits", logits), out("dx", dx),
                      out("dlogits", dlogits)};
  }
  static double flops() { return 0; }
};

}  // namespace kiln
