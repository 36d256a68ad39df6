// What a request may ask of a decoding step besides Sample: other logits, and log-probabilities.
#pragma once

#include <algorithm>
#include <cfloat>
#include "ops/op.h"

namespace kiln {

/// One row's penalties, as three fp32 in a tensor.
struct Penalties {
  /// Divides the positive logits of the tokens so far, the prompt's too, and multiplies the others.
  float repetition = 1;
  float presence = 0;   ///< Is taken off the logit of each token that has been generated.
  float frequency = 0;  ///< Is taken off for each time that the token has been generated.

  /// A token's tally is `kInPrompt` if the prompt has it, plus `kGenerated` for each later use.
  static constexpr int32_t kInPrompt = 1, kGenerated = 2;

  [[nodiscard]] KILN_HOST_DEVICE float applied(float logit, int32_t tally) const {
    if (tally == 0) return logit;
    const float scaled = logit > 0 ? logit / repetition : logit * repetition;
    const int32_t times = tally / kGenerated;
    return times == 0 ? scaled : scaled - (presence + static_cast<float>(times) * frequency);
  }
  bool operator==(const Penalties&) const = default;
};
inline constexpr int64_t kPenaltyFloats = sizeof(Penalties) / sizeof(float);

/// The logit of a token that a mask forbids. Sample never picks it, yet takes it for finite.
inline constexpr float kForbiddenLogit = -FLT_MAX;

/// Applies each row's `penalties`, then its biases, and then its mask to the fp32 `logits`. These
/// stay on the device from step to step, in row `slots[r]` of `tallies` (int32) and `biases`, which
/// are (S, vocab), and of `masks`, which has a bit for each id. First the row's last token, in
/// `tokens`, is tallied as generated. A row with a negative slot is copied, and so are the columns
/// from `vocab` on and the logits that are not finite.
struct AdjustLogits {
  static constexpr std::string_view kName = "adjust_logits";
  Tensor logits, tokens, slots, penalties, tallies, biases, masks, adjusted;

  auto fields() {
    return std::array{in("logits", logits),       in("tokens", tokens),        in("slots", slots),
                      in("penalties", penalties), patched("tallies", tallies), in("biases", biases),
                      in("masks", masks),         out("adjusted", adjusted)};
  }
  static double flops() { return 0; }
};

/// The most of the likeliest tokens whose log-probabilities a request may ask for.
inline constexpr int64_t kMostLogprobs = 20;

/// Follows Sample, and gives log-probabilities over the first `vocab` of the fp32 `logits`. Row r
/// gets that of `tokens[r]`, and then those of the `wanted[r]` likeliest ids, of which the lower
/// comes first in a tie. It gets none if `wanted[r]` is negative. `logprobs` and `ids` (int32) are
/// (R, N, 1 + kMostLogprobs) rings like Sample's, whose `positions` have moved on by 1.
struct ScoreTokens {
  static constexpr std::string_view kName = "score_tokens";
  Tensor logits, tokens, positions, wanted, logprobs, ids;
  int64_t vocab = 0;

  auto fields() {
    return std::array{in("logits", logits),          in("tokens", tokens),
                      in("positions", positions),    in("wanted", wanted),
                      patched("logprobs", logprobs), patched("ids", ids),
                      setting("vocab", vocab)};
  }
  static double flops() { return 0; }
};

}  // namespace kiln
