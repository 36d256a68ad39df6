#pragma once

#include "cuda/runtime/launch.cuh"
#include "ops/qk_norm.h"

namespace kiln::cuda {

// The faster kernels of the variant `packed`, for many tokens whose heads turn whole. Each returns
// false for any other op. The second leaves out the weights' gradients.
bool qk_norm_in_warps(const Launch& launch, const QkNorm& op);
bool qk_norm_in_warps(const Launch& launch, const QkNormBackward& op);

}  // namespace kiln::cuda
