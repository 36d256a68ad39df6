#include "infer/samples.h"

#include <algorithm>
#include <chrono>

#include "core/host_tensor.h"
#include "model/transformer.h"

namespace kiln {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

/// Moves what the completions have gained to `samples`. Returns whether any goes on.
bool collect(const Completions& completions, const PartListener& listener, Samples& samples) {
  bool goes_on = false;
  for (std::size_t i = 0; i < completions.size(); ++i) {
    const CompletionPart part = completions[i]->take();
    samples.answers[i].append(part);
    if (listener && !part.is_empty()) listener(i, part);
    goes_on = goes_on || samples.answers[i].finish == Finish::kNo;
  }
  return goes_on;
}

/// Host logits after a window of tokens, by training's forward pass. Zeros pad it to `width`, which
/// is harmless since attention is causal.
Tensor logits_after(Executor& executor, const Weights& weights, std::span<const int32_t> window,
                    int64_t width) {
  const Tensor tokens = upload_ids(executor, window, {1, width});
  const Tensor hidden = hidden_states(executor, weights, {tokens}).matrix();
  const Tensor logits = logits_of(executor, weights, hidden.slice(std::ssize(window) - 1, 1));
  return executor.dry()
             ? Tensor()
             : executor.backend().download(logits).flat().slice(0, weights.config().vocab);
}

}  // namespace

double Samples::tokens_per_second() const {
  std::size_t tokens = 0;
  for (const CompletionPart& answer : answers) tokens += answer.tokens.size();
  return static_cast<double>(tokens) / seconds;
}

Samples run_samples(BatchGenerator& generator, const Completions& completions,
                    const PartListener& listener) {
  Samples samples{std::vector<CompletionPart>(completions.size())};
  for (const std::shared_ptr<Completion>& completion : completions) generator.add(completion);
  Clock::time_point start = Clock::now();
  generator.read_prompts();
  samples.prefill_seconds = seconds_since(start);
  start = Clock::now();
  while (collect(completions, listener, samples)) generator.step();
  samples.seconds = seconds_since(start) - generator.setup_seconds();
  return samples;
}

Samples run_samples_without_cache(Executor& executor, const Weights& weights, int64_t window,
                                  int64_t vocab, const Completions& completions,
                                  const PartListener& listener) {
  if (executor.dry()) {
    std::ignore = logits_after(executor, weights, std::array{0}, window);
    return {};
  }
  const Clock::time_point start = Clock::now();
  Samples samples{std::vector<CompletionPart>(completions.size())};
  for (const std::shared_ptr<Completion>& completion : completions) {
    const CompletionRequest& request = completion->request();
    std::vector<int32_t> tokens = request.prompt;
    for (int64_t held = std::min(std::ssize(tokens), window); !completion->has_ended();
         held = held < window ? held + 1 : ceil_div(window, 2)) {
      const Tensor logits = logits_after(executor, weights, std::span(tokens).last(held), window);
      if (is_all_finite(logits)) {
        std::vector<float> allowed(logits.as<float>(), logits.as<float>() + vocab);
        const int32_t id = pick_token(allowed, tokens, request.prompt.size(), request.sampler);
        tokens.push_back(id);
        completion->add(request.logprobs
                            ? score_token(elements<float>(logits), id, request.logprobs.value_or(0))
                            : ScoredToken{id});
      } else {
        completion->end(Finish::kNotFinite);
      }
      if (held == window && !request.slides) completion->end(Finish::kLength);
      collect(completions, listener, samples);
    }
  }
  samples.seconds = seconds_since(start);
  return samples;
}

}  // namespace kiln
