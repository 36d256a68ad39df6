#pragma once

#include <optional>

#include "llmc/loader.h"
#include "model/snapshot.h"

namespace kiln::llmc {

/// What a state file holds besides tensors.
struct Bookmark {
  LoaderPlace loader;
  /// llm.c's generator for rounding, now and just before the latest update. kiln rounds by its own,
  /// and keeps this one going for llm.c to resume with.
  Xorshift rounding{13371337};
  Xorshift rounding_at_update = rounding;
};

struct SavedRun {
  Snapshot snapshot;
  Bookmark bookmark;
  std::string source;
  int64_t ranks = 1;
};

/// Writes the model file, the state file and then the DONE marker.
void write_checkpoint(const Snapshot& snapshot, const Bookmark& bookmark, bool with_master,
                      const Path& folder);
void remove_checkpoint(const Path& folder, int64_t step);

/// Checks both files' sizes and values, and reads the tensors only when they are asked for.
[[nodiscard]] SavedRun read_checkpoint(const Path& model, const Path& state);
[[nodiscard]] bool has_checkpoint(const Path& folder);
/// Warns of each damaged one that it passes over, and rejects a folder that has only such.
[[nodiscard]] std::optional<SavedRun> newest_checkpoint(const Path& folder);

}  // namespace kiln::llmc
