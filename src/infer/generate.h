#pragma once

#include <functional>

#include <span>

#include "infer/sampler.h"
#include "model/transformer.h"

namespace kiln {

[[nodiscard]] Draws seeded_draws(uint64_t seed);

struct GenerationSettings {
  int64_t max_tokens = 1;
  /// The most that the model looks back. A longer prompt loses its start, and whenever the window
  /// is full, its older half goes.
  int64_t window = 0;
  int64_t vocab = 0;  ///< Ids from here on are never drawn.
  Sampling sampling{};
  Draws draws = seeded_draws(0);
  int64_t samples = 1;
  std::vector<int32_t> stop{};  ///< A sample ends with any of these tokens.
  bool graph = true;
  bool shares_prompt = true;  ///< Or else each sample reads it into pages of its own.
  float min_p = 0;
  float repetition_penalty = 1;
  bool fp8_cache = false;
};

struct Generation {
  /// The new tokens. A sample ends early if its logits are not finite.
  std::vector<std::vector<int32_t>> samples;
  double tokens_per_second = 0;  ///< After the prompt was read.
  double prefill_seconds = 0;
};

/// Gets a sample's tokens as they come.
using TokenListener = std::function<void(int64_t sample, std::span<const int32_t>)>;

/// Continues one prompt, which must not be empty, as ids. A dry run only takes the memory.
[[nodiscard]] Generation generate(Executor& executor, const Weights& weights,
                                  std::span<const int32_t> prompt,
                                  const GenerationSettings& settings,
                                  const TokenListener& listener = {});

}  // namespace kiln
