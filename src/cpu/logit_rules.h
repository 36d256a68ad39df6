#pragma once

#include <span>
#include "ops/logit_rules.h"

namespace kiln::cpu {

/// One row of the op `ScoreTokens`. `ids` starts with the token, and gets the likeliest ids after
/// it. `logprobs` has as many places.
void score_row(std::span<const float> logits, std::span<int32_t> ids, float* logprobs);

}  // namespace kiln::cpu
