#pragma once

#include "cuda/runtime/launch.cuh"
#include "ops/attention.h"

namespace kiln::cuda::hopper {

// Attention for heads of 256 and 512. They decline the rest.
bool wide_attention(Launch& launch, const Attention& op);
bool wide_attention_backward(Launch& launch, const AttentionBackward& op);

}  // namespace kiln::cuda::hopper
