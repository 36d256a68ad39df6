#pragma once

// Knows the files that lie among people's data and are not data themselves.

#include "system/file.h"

namespace kiln {

/// The run directory, if the file is one of a run's logs or lies in one of its checkpoints.
[[nodiscard]] std::optional<Path> run_of(const Path& file);

/// Whether the file belongs to a run, a model, a tokenizer or a report, is still being written by
/// kiln, or is where this process's own output is redirected. Token shards do not count.
[[nodiscard]] bool is_own_output(const Path& file);

/// Whether it is one of the files in which Hugging Face's `datasets` describes a data set.
[[nodiscard]] bool is_data_set_metadata(const Path& file);

}  // namespace kiln
