#pragma once

#include <optional>

#include "io/tokenizer.h"
#include "model/weights.h"

namespace kiln {

/// Writes a model and its tokenizer as a Hugging Face folder, which must not exist or be empty.
/// The folder takes its name only when it is whole.
void write_model_folder(const Weights& weights, const Tokenizer& tokenizer, const Path& folder);

/// Where a run keeps its model after `steps` steps.
[[nodiscard]] Path checkpoint_path(const Path& run, int64_t steps);
[[nodiscard]] std::optional<Path> latest_checkpoint(const Path& run);

/// Whether anything but an empty folder has this name.
[[nodiscard]] bool is_taken(const Path& path);

}  // namespace kiln
