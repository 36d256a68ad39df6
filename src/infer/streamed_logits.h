#pragma once

#include <span>

#include "model/weight_source.h"

namespace kiln {

/// The fp32 logits (T, vocab) after each of the tokens, from the CPU. It holds one block of the
/// model at a time. If there are `frequencies`, they take the place of the config's for RoPE.
[[nodiscard]] Tensor streamed_logits(const WeightSource& model, std::span<const int32_t> tokens,
                                     std::span<const float> frequencies = {});

}  // namespace kiln
