#include "infer/sample.h"

#include <algorithm>
#include <cmath>

#include "core/host_tensor.h"

namespace kiln {
namespace {

int32_t draw(std::span<const float> logits, float temperature, double uniform) {
  const float largest = *std::max_element(logits.begin(), logits.end());
  std::vector<double> cumulative;
  cumulative.reserve(logits.size());
  double total = 0;
  for (const float logit : logits) {
    cumulative.push_back(total += std::exp((logit - largest) / temperature));
  }
  const auto chosen = std::upper_bound(cumulative.begin(), cumulative.end() - 1, uniform * total);
  return static_cast<int32_t>(chosen - cumulative.begin());
}

}  // namespace

std::vector<int32_t> sample(Ops& op, const Weights& weights, std::vector<int32_t> prompt,
                            const SampleSettings& settings) {
  // One shape serves all steps. Attention is causal, so the unused end of the window is harmless.
  const int64_t window = std::min(settings.window, std::ssize(prompt) + settings.count);
  const Tensor tokens = op.allocate({1, window}, DType::kI32);
  const Tensor staged = host_tensor({1, window}, DType::kI32);
  const auto logits_at = [&](int64_t place) {
    return logits_of(op, weights, hidden_states(op, weights, tokens).matrix().slice(place, 1));
  };
  if (op.options().dry) {
    logits_at(0);
    return {};
  }
  const Random random(settings.seed, Purpose::kSampling);
  for (int64_t i = 0; i < settings.count; ++i) {
    const int64_t length = std::min(window, std::ssize(prompt));
    std::copy(prompt.end() - length, prompt.end(), staged.as<int32_t>());
    op.backend().upload(staged, tokens);
    const Tensor logits = op.backend().download(logits_at(length - 1));
    prompt.push_back(draw(elements<float>(logits).first(settings.vocab), settings.temperature,
                          random.uniform(i)));
  }
  return {prompt.end() - settings.count, prompt.end()};
}

}  // namespace kiln
