#pragma once

#include "ops/op.h"

namespace kiln {

/// logits ← cap · tanh(logits / cap), in fp32.
struct Softcap {
  static constexpr std::string_view kName = "softcap";
  Tensor logits;
  float cap = 0;

  auto fields() { return std::array{out("logits", logits, true), setting("cap", cap)}; }
  static double flops() { return 0; }
};

}  // namespace kiln
