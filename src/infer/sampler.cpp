#include "infer/sampler.h"

#include <algorithm>

#include "core/random.h"
#include "cpu/logit_rules.h"
#include "cpu/sample.h"

namespace kiln {

void add_tallies(std::span<const int32_t> tokens, std::size_t prompt_size,
                 std::span<int32_t> tallies) {
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    if (tokens[i] >= std::ssize(tallies)) continue;
    int32_t& tally = tallies[tokens[i]];
    tally = i < prompt_size ? Penalties::kInPrompt : tally + Penalties::kGenerated;
  }
}

float SamplerSettings::draw(int64_t index) const {
  return draws != nullptr ? (*draws)(sample, index)
                          : Random(seed, Purpose::kSampling, 0, sample).uniform_float(index);
}

int32_t pick_token(std::span<float> logits, std::span<const int32_t> tokens,
                   std::size_t prompt_size, const SamplerSettings& settings) {
  std::vector<int32_t> tallies(logits.size());
  add_tallies(tokens, prompt_size, tallies);
  for (std::size_t id = 0; id < logits.size(); ++id)
    logits[id] = settings.penalties().applied(logits[id], tallies[id]);
  for (const auto& [id, bias] : settings.biases) logits[id] += bias;
  std::vector<float> sorted(logits.size());
  return cpu::draw_token(logits, settings.sampling, settings.min_p,
                         settings.draw(std::ssize(tokens.subspan(prompt_size))), sorted);
}

ScoredToken ScoredToken::of(std::span<const int32_t> ids, const float* logprobs) {
  ScoredToken token{ids[0], logprobs[0]};
  for (std::size_t i = 1; i < ids.size(); ++i) token.likeliest.emplace_back(ids[i], logprobs[i]);
  return token;
}

ScoredToken score_token(std::span<const float> logits, int32_t id, int64_t likeliest) {
  std::vector<int32_t> ids(1 + std::min(likeliest, std::ssize(logits)), id);
  std::vector<float> logprobs(ids.size());
  cpu::score_row(logits, ids, logprobs.data());
  return ScoredToken::of(ids, logprobs.data());
}

}  // namespace kiln
