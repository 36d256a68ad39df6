#pragma once

#include "ops/quantized_matmul.h"

namespace kiln::cpu {

/// The floats in this processor's widest vectors.
[[nodiscard]] int widest_lanes();

/// As `dot_matmul`, from weights that are expanded only in registers. `scratch` has room for x.
void dot_matmul(const QuantizedMatmul& op, float* scratch, int lanes = widest_lanes());

}  // namespace kiln::cpu
