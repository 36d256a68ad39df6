// What lies between an expert's two matmuls. A pick's gate is applied here and not to the expert's
// output, so the backward pass needs no copy of that output.
#pragma once

#include "ops/op.h"

namespace kiln {

/// SwiGLU, or GeGLU, as in the op Swiglu. With a `limit` it is gpt-oss's: g · σ(kSlope · g) · (u +
/// 1), where g is kept below the limit and u within ± the limit.
struct Glu {
  static constexpr float kSlope = 1.702F;

  bool gelu = false;
  float limit = 0;

  [[nodiscard]] auto fields() const {
    return std::array{setting("gelu", gelu), setting("limit", limit)};
  }
};

/// The rows of the first matmul's result `pre`, with their routes. `bias` has a row for each
/// expert.
struct ExpertHidden {
  Tensor pre, bias, picks, gates, sources;
  Glu glu{};

  auto fields() {
    return std::array{in("pre", pre),     optional(in("bias", bias)), in("picks", picks),
                      in("gates", gates), in("sources", sources),     nested(glu)};
  }
};

/// y = the row's gate · glu(pre + bias). An idle row is not read, and gives zeros.
struct ExpertActivation {
  static constexpr std::string_view kName = "expert_activation";
  ExpertHidden hidden;
  Tensor y;

  auto fields() { return std::array{nested(hidden), out("y", y)}; }
  static double flops() { return 0; }
};

/// dpre, with zeros in the idle rows, and dgates in fp32. With `y` it forms the forward pass's
/// result again.
struct ExpertActivationBackward {
  static constexpr std::string_view kName = "expert_activation_backward";
  Tensor dy;
  ExpertHidden hidden;
  Tensor dpre, dgates, y;

  auto fields() {
    return std::array{in("dy", dy), nested(hidden), out("dpre", dpre), out("dgates", dgates),
                      optional(out("y", y))};
  }
  static double flops() { return 0; }
};

}  // namespace kiln
