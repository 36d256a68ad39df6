// An attention sink is a trained fp32 logit for each head, which joins the softmax's denominator
// and has no value.
#pragma once

#include "ops/op.h"

namespace kiln {

/// Turns the op Attention's results into those with sinks: y ← y · σ(lse − sink), and lse ←
/// log(e^lse + e^sink). Given those, AttentionBackward is right as it stands.
struct AddSinks {
  static constexpr std::string_view kName = "add_sinks";
  Tensor sinks, y, lse;

  auto fields() { return std::array{in("sinks", sinks), out("y", y, true), out("lse", lse, true)}; }
  static double flops() { return 0; }
};

/// dsinks = −Σ_tokens e^(sink − lse) · (dy · y), from what AddSinks has left.
struct SinksBackward {
  static constexpr std::string_view kName = "sinks_backward";
  Tensor dy, y, lse, sinks, dsinks;
  bool accumulate = false;

  auto fields() {
    return std::array{in("dy", dy),
                      in("y", y),
                      in("lse", lse),
                      in("sinks", sinks),
                      out("dsinks", dsinks, accumulate),
                      setting("accumulate", accumulate)};
  }
  static double flops() { return 0; }
};

}  // namespace kiln
