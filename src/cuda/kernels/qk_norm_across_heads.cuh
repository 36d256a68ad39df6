#pragma once

#include "cuda/kernels/pack.cuh"
#include "ops/qk_norm.h"

namespace kiln::cuda {

// QkNorm with one norm for all query heads and one for all key heads. Both decline other ops.
bool qk_norm_across_heads(Launch& launch, const QkNorm& op);
bool qk_norm_across_heads_backward(Launch& launch, const QkNormBackward& op);

}  // namespace kiln::cuda
