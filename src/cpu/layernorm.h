#pragma once

#include "ops/norm.h"

namespace kiln::cpu {

/// `mean` and `rstd` may be left out.
void apply_layernorm(const LayerNorm& op);

}  // namespace kiln::cpu
