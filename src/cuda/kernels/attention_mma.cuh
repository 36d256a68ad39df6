#pragma once

#include "cuda/runtime/launch.cuh"
#include "ops/attention.h"

namespace kiln::cuda {

// Attention on any GPU's tensor cores, for bf16 and heads of 64, 128, 256 or 512. They decline the
// rest.
bool mma_attention(Launch& launch, const Attention& op);
bool mma_attention_backward(Launch& launch, const AttentionBackward& op);

}  // namespace kiln::cuda
