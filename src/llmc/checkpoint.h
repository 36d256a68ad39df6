#pragma once

#include <optional>

#include "llmc/loader.h"
#include "model/snapshot.h"

namespace kiln::llmc {

/// What a rank's state file holds besides tensors.
struct Bookmark {
  LoaderPlace loader;
  /// llm.c's generator for rounding, now and just before the latest update. kiln rounds by its own,
  /// and keeps this one going for llm.c to resume with.
  Xorshift rounding{13371337};
  Xorshift rounding_at_update = rounding;

  [[nodiscard]] static Bookmark at_start(int rank);
  /// The header and the tail of a state file, for the rank that writes it.
  [[nodiscard]] std::string packed() const;
};

struct SavedRun {
  Snapshot snapshot;
  Bookmark bookmark;
  std::string source;
  int64_t ranks = 1;  ///< That saved it. If this run has another number, there is only its step.
  uint32_t checksum = 0;  ///< Of the model file, for several ranks to compare.
};

struct StateLayout {
  bool with_master = true;
  bool is_split = false;  ///< ZeRO 1: each rank's file has a slice of each tensor.
};

/// Whether each tensor has a slice of the same size for each rank.
[[nodiscard]] bool splits_evenly(const Config& config, int64_t ranks);

/// Writes a state file for each rank's packed bookmark, the model file and then the DONE marker.
void write_checkpoint(const Snapshot& snapshot, const std::vector<std::string>& bookmarks,
                      StateLayout layout, const Path& folder);
/// Does nothing unless the step has its DONE marker.
void remove_checkpoint(const Path& folder, int64_t step, int ranks);
/// Rejects a folder in which a checkpoint after step `start`, up to step `end`, would replace a
/// file that is not part of an earlier checkpoint.
void check_names_are_free(const Path& folder, int64_t start, int64_t end);

/// Checks the sizes and values of all ranks' files, in either layout, and reads the tensors only
/// when they are asked for. The bookmark is `rank`'s.
[[nodiscard]] SavedRun read_checkpoint(const Path& folder, int64_t step, int rank, int ranks);
[[nodiscard]] bool has_checkpoint(const Path& folder);
/// Warns of each damaged one that it passes over, and rejects a folder that has only such.
[[nodiscard]] std::optional<SavedRun> newest_checkpoint(const Path& folder, int rank, int ranks);

}  // namespace kiln::llmc
