#pragma once

// Opens a run's data, splits off the validation set, and identifies both by their tokens.

#include "data/hellaswag.h"
#include "train/run_directory.h"
#include "train/settings.h"

namespace kiln {

struct RunData {
  Tokenizer tokenizer;
  TokenStream train, validation;
  std::vector<Question> hellaswag;
  int64_t seq = 0;  ///< Tokens in a row. Its default depends on how much data there is.
  /// The size and checksum of `train`. A run stores it, and refuses to resume if it has changed.
  std::string identity;
};

/// Chooses the tokenizer, and reads and checks all of the data, which needs no device. If the model
/// is a shape with no vocabulary, it takes the tokenizer's.
[[nodiscard]] RunData open_run_data(const TrainSettings& settings, ModelSource& model,
                                    const std::optional<RunDirectory::Resumed>& resumed);

/// Rejects data that differs between the ranks. All ranks must call it.
void require_same_data(const RunData& data, const distributed::ProcessGroup& group);

/// Shortens the validation set to at most `targets` scored tokens. Returns how many are left.
int64_t limit_validation(RunData& data, int64_t targets);

}  // namespace kiln
