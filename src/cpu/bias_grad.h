#pragma once

#include "ops/matmul.h"

namespace kiln::cpu {

/// The BiasGrad op, for kernels of other ops that end with it. With no dbias it does nothing.
void sum_columns(const BiasGrad& op);

}  // namespace kiln::cpu
