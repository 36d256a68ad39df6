#pragma once

#include "ops/expert_rows.h"

namespace kiln {

/// Row i of y is the sum of x's rows j = firsts[i], nexts[j], nexts[nexts[j]] and so on, until
/// kIdleRow. It is the backward pass of a GatherRows that takes a row any number of times.
struct SumCopies {
  static constexpr std::string_view kName = "sum_copies";
  Tensor x, firsts, nexts, y;

  auto fields() {
    return std::array{in("x", x), in("firsts", firsts), in("nexts", nexts), out("y", y)};
  }
  static double flops() { return 0; }
};

/// Multiplies each row of x by its fp32 factor.
struct ScaleRows {
  static constexpr std::string_view kName = "scale_rows";
  Tensor x, factors;

  auto fields() { return std::array{out("x", x, true), in("factors", factors)}; }
  static double flops() { return 0; }
};

}  // namespace kiln
