#include "infer/generate.h"

#include <algorithm>

#include "infer/samples.h"

namespace kiln {

Draws seeded_draws(uint64_t seed) {
  return [seed](int64_t sample, int64_t index) {
    return SamplerSettings{.seed = seed, .sample = sample}.draw(index);
  };
}

Generation generate(Executor& executor, const Weights& weights, std::span<const int32_t> prompt,
                    const GenerationSettings& settings, const TokenListener& listener) {
  BatchGenerator generator(
      executor, weights, settings.vocab,
      {.sequences = settings.samples,
       .longest = std::min(settings.window, std::ssize(prompt) + settings.max_tokens - 1),
       .burst = longest_burst(executor.backend()),
       .graph = settings.graph,
       .shares_prefixes = settings.shares_prompt,
       .fp8_cache = settings.fp8_cache});
  if (executor.dry()) return {};
  Completions completions;
  for (int64_t sample = 0; sample < settings.samples; ++sample) {
    completions.push_back(std::make_shared<Completion>(
        CompletionRequest{.prompt = {prompt.begin(), prompt.end()},
                          .max_tokens = settings.max_tokens,
                          .sampler = {.sampling = settings.sampling,
                                      .min_p = settings.min_p,
                                      .repetition_penalty = settings.repetition_penalty,
                                      .sample = sample,
                                      .draws = &settings.draws},
                          .stop_tokens = settings.stop,
                          .slides = true}));
  }
  Generation generation{std::vector<std::vector<int32_t>>(settings.samples)};
  const auto take_ids = [&](std::size_t sample, const CompletionPart& part) {
    std::vector<int32_t>& ids = generation.samples[sample];
    for (const ScoredToken& token : part.tokens) ids.push_back(token.id);
    if (listener && !part.tokens.empty())
      listener(static_cast<int64_t>(sample), std::span(ids).last(part.tokens.size()));
  };
  const Samples timed = run_samples(generator, completions, take_ids);
  generation.tokens_per_second = timed.tokens_per_second();
  generation.prefill_seconds = timed.prefill_seconds;
  return generation;
}

}  // namespace kiln
