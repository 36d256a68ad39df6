#include "infer/sampler.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <unordered_map>

#include "core/random.h"
#include "cpu/sample.h"

namespace kiln {
namespace {

void apply_penalties(std::span<float> logits, std::span<const int32_t> tokens,
                     std::size_t prompt_size, const SamplerSettings& s) {
  std::unordered_map<int32_t, float> times_generated;
  for (std::size_t i = 0; i < tokens.size(); ++i)
    times_generated[tokens[i]] += i < prompt_size ? 0.0F : 1.0F;
  for (const auto& [id, times] : times_generated) {
    if (id >= std::ssize(logits)) continue;
    float& logit = logits[id];
    logit = logit > 0 ? logit / s.repetition_penalty : logit * s.repetition_penalty;
    if (times > 0) logit -= s.presence_penalty + times * s.frequency_penalty;
  }
}

}  // namespace

float SamplerSettings::draw(int64_t index) const {
  return draws != nullptr ? (*draws)(sample, index)
                          : Random(seed, Purpose::kSampling, 0, sample).uniform_float(index);
}

int32_t pick_token(std::span<float> logits, std::span<const int32_t> tokens,
                   std::size_t prompt_size, const SamplerSettings& settings) {
  if (settings.has_penalty()) apply_penalties(logits, tokens, prompt_size, settings);
  for (const auto& [id, bias] : settings.biases) logits[id] += bias;
  std::vector<float> sorted(logits.size());
  return cpu::draw_token(logits, settings.sampling, settings.min_p,
                         settings.draw(std::ssize(tokens.subspan(prompt_size))), sorted);
}

ScoredToken score_token(std::span<const float> logits, int32_t id, int64_t likeliest) {
  const double largest = std::ranges::max(logits);
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - largest);
  const double shift = largest + std::log(sum);
  std::vector<int32_t> ids(likeliest > 0 ? logits.size() : 0);
  std::iota(ids.begin(), ids.end(), 0);
  const auto end = ids.begin() + std::min(likeliest, std::ssize(ids));
  std::partial_sort(ids.begin(), end, ids.end(), [&](int32_t a, int32_t b) {
    return std::pair(-logits[a], a) < std::pair(-logits[b], b);
  });
  ScoredToken token{id, logits[id] - shift};
  for (auto other = ids.begin(); other != end; ++other)
    token.likeliest.emplace_back(*other, logits[*other] - shift);
  return token;
}

}  // namespace kiln
