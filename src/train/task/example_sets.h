#pragma once

#include "data/examples.h"
#include "system/json.h"
#include "train/task/source_files.h"

namespace kiln {

/// A run's chats or pairs.
struct ExampleSets {
  Examples train;
  Examples validation{};  ///< Empty with --val none.
  /// The set is too small to hold any out, so `validation` is a sample of `train`.
  bool validates_on_train = false;
  std::vector<ExampleOrigin> held_out{};  ///< The records of --data that are not trained on.
  int64_t copies = 0;  ///< Examples that are left out of `validation`, since `train` has them too.
  int64_t seq = 0;
  int64_t rows = 0;     ///< That the training examples are packed into.
  double fullness = 0;  ///< The share of those rows that is not padding.
};

/// Reads them, chooses a row that fits the longest, and sets validation examples aside. Only --seq
/// cuts an example; without it, one that the context cannot hold is rejected.
[[nodiscard]] ExampleSets open_example_sets(const TrainSettings& settings,
                                            const SourceFiles& sources, const Tokenizer& tokenizer,
                                            const Config& config, const TextOptions& reading);

/// Keeps whole records of about `tokens` in all.
void limit_validation(ExampleSets& examples, int64_t tokens);

[[nodiscard]] std::string identity_of(const Examples& examples);

/// The validation examples of a run with --val-reward, as GRPO would validate on them.
struct ScoredValidation {
  ExampleSets sets;
  GrpoSettings settings;
};
[[nodiscard]] ScoredValidation scored_validation(const ExampleSets& examples,
                                                 const std::vector<std::string>& rewards);

/// The held-out records, as a list with each `file` and its `lines` or `rows`.
[[nodiscard]] Json held_out_json(const ExampleSets& examples);

}  // namespace kiln
