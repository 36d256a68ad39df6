#pragma once

#include <span>

#include "model/weight_source.h"

namespace kiln {

/// The fp32 logits (T, vocab) after each of the tokens, from the CPU. It holds one block of the
/// model at a time.
[[nodiscard]] Tensor streamed_logits(const WeightSource& model, std::span<const int32_t> tokens);

}  // namespace kiln
