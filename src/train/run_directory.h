#pragma once

#include <optional>

#include "formats/checkpoint.h"
#include "formats/run_files.h"
#include "system/log_file.h"

namespace kiln {

/// Which checkpoints stay.
struct Retention {
  int64_t last = 3;   ///< 0 keeps all.
  int64_t every = 0;  ///< Milestones: the multiples of this, unless it is 0.
};

/// A run's folder. Nothing that it holds changes before `begin`.
class RunDirectory {
 public:
  /// The checkpoint that a run goes on from.
  struct Resumed {
    Path folder;
    Snapshot snapshot;
    RunSettings settings;
    Json line;  ///< Of its step, for metrics.jsonl, without what the chores add.
  };

  enum class Access : uint8_t {
    kWrite,
    kRead,  ///< For the other ranks, which only need the checkpoint.
  };

  /// A writer rejects a folder that holds a run, unless `resume`.
  RunDirectory(Path path, bool resume, Access access = Access::kWrite);

  [[nodiscard]] const Path& path() const { return path_; }
  [[nodiscard]] const std::optional<Resumed>& resumed() const { return resumed_; }
  /// The resumed checkpoint's name and a checksum of its contents, or "none".
  [[nodiscard]] std::string checkpoint_identity() const;
  /// The line in metrics.jsonl of the resumed step, if that got so far as to be validated.
  [[nodiscard]] std::optional<Json> settled_line() const;

  /// Rejects settings that would not continue the resumed run, and tells of other changes.
  void check_continues(const RunSettings& settings) const;
  /// Makes the folder, or takes it back to before the line of the resumed step.
  void begin(const RunSettings& settings);
  /// Writes a checkpoint, and then removes those that are no longer kept.
  void save(const Snapshot& snapshot, const Json& line, const Tokenizer& tokenizer,
            Retention retention) const;

 private:
  void reject_if_in_use(bool resume) const;

  Path path_;
  std::optional<FolderLock> lock_;
  std::optional<Resumed> resumed_;
  RunSettings settings_;
};

}  // namespace kiln
