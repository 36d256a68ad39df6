#pragma once

#include "ops/op.h"

namespace kiln {

/// Some of a matrix's columns: runs of `run`, which lie `step` apart from `first` on. With no `run`
/// they are all columns.
struct Columns {
  int64_t first = 0;
  int64_t run = 0;
  int64_t step = 0;

  explicit operator bool() const { return run > 0; }
  /// Where the i-th of them lies.
  [[nodiscard]] KILN_HOST_DEVICE int64_t operator[](int64_t i) const {
    return run > 0 ? first + i / run * step + i % run : i;
  }
};

/// y = values · σ(gates), or values · gelu(gates), of the chosen columns of each.
struct Gate {
  static constexpr std::string_view kName = "gate";
  Tensor gates{}, values{}, y{};
  Columns gate_columns{}, value_columns{};
  bool gelu = false;

  auto fields() {
    return std::array{in("gates", gates),
                      in("values", values),
                      out("y", y),
                      setting("gate_columns", gate_columns),
                      setting("value_columns", value_columns),
                      setting("gelu", gelu)};
  }
  static double flops() { return 0; }
};

/// It fills the chosen columns of dgates and dvalues.
struct GateBackward {
  static constexpr std::string_view kName = "gate_backward";
  Tensor dy{}, gates{}, values{}, dgates{}, dvalues{};
  Columns gate_columns{}, value_columns{};
  bool gelu = false;

  auto fields() {
    return std::array{in("dy", dy),
                      in("gates", gates),
                      in("values", values),
                      patched("dgates", dgates),
                      patched("dvalues", dvalues),
                      setting("gate_columns", gate_columns),
                      setting("value_columns", value_columns),
                      setting("gelu", gelu)};
  }
  static double flops() { return 0; }
};

}  // namespace kiln
