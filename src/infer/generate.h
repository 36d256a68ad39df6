#pragma once

#include <functional>

#include <span>

#include "model/transformer.h"
#include "ops/sample.h"

namespace kiln {

/// The uniform number in [0, 1) that picks a sample's token.
using Draws = std::function<float(int64_t sample, int64_t index)>;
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
  bool cache = true;            ///< Or else each token takes a pass over the whole window.
  bool graph = true;
};

struct Generation {
  std::vector<std::vector<int32_t>> samples;  ///< The new tokens.
  double prefill_seconds = 0;
  double seconds = 0;  ///< After the prompt was read.

  [[nodiscard]] double tokens_per_second() const;
};

/// Gets a sample's tokens as they come.
using TokenListener = std::function<void(int64_t sample, std::span<const int32_t>)>;

/// Continues the prompt, which must not be empty. A dry run only takes the memory.
[[nodiscard]] Generation generate(Executor& executor, const Weights& weights,
                                  std::span<const int32_t> prompt,
                                  const GenerationSettings& settings,
                                  const TokenListener& listener = {});

}  // namespace kiln
