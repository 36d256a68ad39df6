#pragma once

#include "ops/op.h"

namespace kiln {

/// Adds the last `count` columns of x to the last of y. Either may be fp32.
struct AddColumns {
  static constexpr std::string_view kName = "add_columns";
  Tensor x, y;
  int64_t count = 0;

  auto fields() { return std::array{in("x", x), out("y", y, true), setting("count", count)}; }
  static double flops() { return 0; }
};

}  // namespace kiln
