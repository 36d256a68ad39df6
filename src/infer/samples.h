#pragma once

#include "infer/batch_generator.h"

namespace kiln {

/// The answers to a few requests that are made together, and the time that they took.
struct Samples {
  std::vector<CompletionPart> answers;
  double prefill_seconds = 0;
  double seconds = 0;  ///< After the prompts were read.

  [[nodiscard]] double tokens_per_second() const;
};

using Completions = std::vector<std::shared_ptr<Completion>>;
/// Gets each part of an answer as it comes.
using PartListener = std::function<void(std::size_t sample, const CompletionPart&)>;

[[nodiscard]] Samples run_samples(BatchGenerator& generator, const Completions& completions,
                                  const PartListener& listener);

/// A check on the generator, which shares neither its cache nor its steps: each token takes
/// training's forward pass over `window` tokens. Ids from `vocab` on are never drawn. A dry run
/// only takes the memory.
[[nodiscard]] Samples run_samples_without_cache(Executor& executor, const Weights& weights,
                                                int64_t window, int64_t vocab,
                                                const Completions& completions,
                                                const PartListener& listener);

}  // namespace kiln
