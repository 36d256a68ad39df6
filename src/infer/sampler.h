#pragma once

#include <functional>
#include <span>
#include <vector>

#include "ops/logit_rules.h"
#include "ops/sample.h"

namespace kiln {

/// The uniform number in [0, 1) that picks a sample's token.
using Draws = std::function<float(int64_t sample, int64_t index)>;

/// How one sequence picks its tokens. The penalties apply first, then the biases, and `min_p` last.
struct SamplerSettings {
  Sampling sampling{};
  float min_p =
      0;  ///< Drops the tokens with less than this share of the likeliest one's probability.
  float repetition_penalty = 1;  ///< This and the next two are as in `Penalties`.
  float presence_penalty = 0;
  float frequency_penalty = 0;
  std::vector<std::pair<int32_t, float>> biases{};  ///< Each is added to that id's logit.
  uint64_t seed = 0;
  int64_t sample = 0;  ///< Each number gives other draws from the same seed.
  /// Takes the seed's place. It is asked once for each token, in order, and may be asked for some
  /// more.
  const Draws* draws = nullptr;

  /// The uniform number in [0, 1) that picks the new token with this index.
  [[nodiscard]] float draw(int64_t index) const;
  [[nodiscard]] Penalties penalties() const {
    return {repetition_penalty, presence_penalty, frequency_penalty};
  }
  [[nodiscard]] bool changes_logits() const {
    return penalties() != Penalties() || !biases.empty();
  }
};

/// Adds each token to its tally, as `Penalties` counts them, if there is one for its id.
void add_tallies(std::span<const int32_t> tokens, std::size_t prompt_size,
                 std::span<int32_t> tallies);

/// Picks the token that follows `tokens`, whose first `prompt_size` are the prompt. It changes the
/// logits.
[[nodiscard]] int32_t pick_token(std::span<float> logits, std::span<const int32_t> tokens,
                                 std::size_t prompt_size, const SamplerSettings& settings);

/// Log-probabilities are the model's own, before the temperature, the penalties and the filters.
struct ScoredToken {
  int32_t id = 0;
  double logprob = 0;
  std::vector<std::pair<int32_t, double>> likeliest{};  ///< In descending order.

  /// From one entry of the rings of the op `ScoreTokens`.
  [[nodiscard]] static ScoredToken of(std::span<const int32_t> ids, const float* logprobs);
};

[[nodiscard]] ScoredToken score_token(std::span<const float> logits, int32_t id, int64_t likeliest);

}  // namespace kiln
