#pragma once

#include "data/examples.h"
#include "train/run_sources.h"

namespace kiln {

/// A run's chats or pairs.
struct RunExamples {
  Examples train, validation;
  int64_t seq = 0;
  int64_t rows = 0;     ///< That the training examples are packed into.
  double fullness = 0;  ///< The share of those rows that is not padding.
};

/// Reads them, chooses the length of a row, and holds out whole examples unless there is a --val.
[[nodiscard]] RunExamples open_run_examples(const TrainSettings& settings,
                                            const RunSources& sources, const Tokenizer& tokenizer,
                                            const Config& config);

/// Keeps whole examples of about `tokens` in all.
void limit_validation(RunExamples& examples, int64_t tokens);

[[nodiscard]] std::string identity_of(const Examples& examples);

}  // namespace kiln
