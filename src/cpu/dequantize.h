#pragma once

#include <span>
#include "ops/dequantize.h"

namespace kiln::cpu {

/// Expands an even number of weights that share a scale.
void decode_weights(Quantization format, const uint8_t* codes, float scale,
                    std::span<float> weights);

}  // namespace kiln::cpu
