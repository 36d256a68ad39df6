#pragma once

#include <vector>

#include "model/gpt2.h"

namespace kiln {

struct SampleSettings {
  int64_t count = 0;   ///< New tokens.
  int64_t window = 0;  ///< The most that the model looks back.
  int64_t vocab = 0;   ///< Ids from here on are never drawn.
  float temperature = 1;
  uint64_t seed = 0;
};

/// Continues the prompt, which must not be empty, and returns the new tokens. It runs the whole
/// window for each token, so it suits a short look at a model. A dry run only takes the memory.
[[nodiscard]] std::vector<int32_t> sample(Ops& op, const Weights& weights,
                                          std::vector<int32_t> prompt,
                                          const SampleSettings& settings);

}  // namespace kiln
