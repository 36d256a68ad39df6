#pragma once

#include "cuda/runtime/launch.cuh"
#include "ops/decode.h"

namespace kiln::cuda {

// The variants of DecodeMatmul for more rows than shared memory holds. They take no norms.
bool multiply_row_groups(Launch& launch, const DecodeMatmul& op);
bool adapt_after_matmul(Launch& launch, const DecodeMatmul& op);

}  // namespace kiln::cuda
