#pragma once

#include <span>

#include "ops/sample.h"

namespace kiln::cpu {

/// One row of the op `Sample`. After its filters, this also drops the tokens that have less than
/// `min_p` of the likeliest one's probability. `sorted` is room for a copy of the logits.
[[nodiscard]] int32_t draw_token(std::span<const float> logits, const Sampling& sampling,
                                 float min_p, float draw, std::span<float> sorted);

}  // namespace kiln::cpu
