#pragma once

#include "ops/gelu.h"

namespace kiln::cpu {

/// The Gelu op, for kernels of other ops that end with it.
void apply_gelu(const Gelu& op);

}  // namespace kiln::cpu
