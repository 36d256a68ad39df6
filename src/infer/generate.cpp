#include "infer/generate.h"

#include <algorithm>
#include <chrono>

#include "core/host_tensor.h"
#include "infer/batch_generator.h"
#include "infer/step_runner.h"

namespace kiln {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

/// The most that the model will look back on.
int64_t window_for(std::span<const int32_t> prompt, const GenerationSettings& settings) {
  return std::min(settings.window, std::ssize(prompt) + settings.max_tokens - 1);
}

/// One completion for each sample of a prompt, and the tokens collected from them so far.
class Samples {
 public:
  Samples(std::span<const int32_t> prompt, const GenerationSettings& settings)
      : result{std::vector<std::vector<int32_t>>(settings.samples)} {
    for (int64_t sample = 0; sample < settings.samples; ++sample) {
      completions.push_back(std::make_shared<Completion>(CompletionRequest{
          .prompt = {prompt.begin(), prompt.end()},
          .max_tokens = settings.max_tokens,
          .sampler = {.sampling = settings.sampling, .sample = sample, .draws = &settings.draws},
          .stop_tokens = settings.stop,
          .slides = true}));
    }
  }

  /// Takes their new tokens. Returns whether any sample goes on.
  bool hand_over(const TokenListener& listener) {
    bool goes_on = false;
    for (std::size_t sample = 0; sample < completions.size(); ++sample) {
      const CompletionPart part = completions[sample]->take();
      std::vector<int32_t>& tokens = result.samples[sample];
      for (const ScoredToken& token : part.tokens) tokens.push_back(token.id);
      if (listener && !part.tokens.empty())
        listener(static_cast<int64_t>(sample), std::span(tokens).last(part.tokens.size()));
      result.is_finite = result.is_finite && part.finish != Finish::kNotFinite;
      goes_on = goes_on || !completions[sample]->has_ended();
    }
    return goes_on;
  }

  std::vector<std::shared_ptr<Completion>> completions;
  Generation result;
};

/// Host logits after a window of tokens, by training's forward pass. Zeros pad it to `width`, which
/// is harmless since attention is causal.
Tensor logits_after(Executor& executor, const Weights& weights, std::span<const int32_t> window,
                    int64_t width) {
  const Tensor tokens = upload_ids(executor, window, {1, width});
  const Tensor hidden = hidden_states(executor, weights, {tokens}).matrix();
  const Tensor logits = logits_of(executor, weights, hidden.slice(std::ssize(window) - 1, 1));
  return executor.dry() ? Tensor() : executor.backend().download(logits).flat();
}

/// A check on the generator, which shares neither its cache nor its steps.
Generation generate_without_cache(Executor& executor, const Weights& weights,
                                  std::span<const int32_t> prompt,
                                  const GenerationSettings& settings,
                                  const TokenListener& listener) {
  const int64_t width = window_for(prompt, settings);
  if (executor.dry()) {
    std::ignore = logits_after(executor, weights, prompt.first(1), width);
    return {};
  }
  const Clock::time_point start = Clock::now();
  Samples samples(prompt, settings);
  for (const std::shared_ptr<Completion>& completion : samples.completions) {
    std::vector<int32_t> tokens(prompt.begin(), prompt.end());
    for (int64_t held = std::min(std::ssize(tokens), width); !completion->has_ended();
         held = held < width ? held + 1 : ceil_div(width, 2)) {
      const Tensor logits = logits_after(executor, weights, std::span(tokens).last(held), width)
                                .slice(0, settings.vocab);
      if (!is_all_finite(logits)) completion->end(Finish::kNotFinite);
      tokens.push_back(pick_token(elements<float>(logits), tokens, prompt.size(),
                                  completion->request().sampler));
      completion->add({tokens.back()});
      samples.hand_over(listener);
    }
  }
  samples.result.seconds = seconds_since(start);
  return samples.result;
}

}  // namespace

Draws seeded_draws(uint64_t seed) {
  return [seed](int64_t sample, int64_t index) {
    return SamplerSettings{.seed = seed, .sample = sample}.draw(index);
  };
}

double Generation::tokens_per_second() const {
  std::size_t tokens = 0;
  for (const std::vector<int32_t>& sample : samples) tokens += sample.size();
  return static_cast<double>(tokens) / seconds;
}

Generation generate(Executor& executor, const Weights& weights, std::span<const int32_t> prompt,
                    const GenerationSettings& settings, const TokenListener& listener) {
  if (!settings.cache) return generate_without_cache(executor, weights, prompt, settings, listener);
  // No sequence waits to join, so a GPU can take long bursts.
  BatchGenerator generator(executor, weights, settings.vocab,
                           {.sequences = settings.samples,
                            .longest = window_for(prompt, settings),
                            .burst = executor.backend().info().is_gpu ? kPageTokens : 1,
                            .graph = settings.graph,
                            .shares_prefixes = settings.shares_prompt});
  if (executor.dry()) return {};
  Samples samples(prompt, settings);
  for (const std::shared_ptr<Completion>& completion : samples.completions)
    generator.add(completion);
  Clock::time_point start = Clock::now();
  generator.read_prompts();
  samples.result.prefill_seconds = seconds_since(start);
  start = Clock::now();
  while (samples.hand_over(listener)) generator.step();
  samples.result.seconds = seconds_since(start) - generator.setup_seconds();
  return samples.result;
}

}  // namespace kiln
