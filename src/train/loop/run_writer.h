#pragma once

#include "train/plan/run_plan.h"

namespace kiln {

/// Writes a run's settings and checkpoints to its folder. Only rank 0 has one.
class RunWriter {
 public:
  /// Creates and locks the folder, and writes run.json and config.toml. For a resumed run, it also
  /// drops the log lines from the resumed step on, since training writes those again.
  explicit RunWriter(const RunPlan& plan);

  /// Writes a checkpoint with its step's line of metrics, and then removes those that are no longer
  /// kept.
  void save(const Snapshot& snapshot, const Json& line) const;

 private:
  const RunPlan& plan_;
  std::shared_ptr<const FolderLock> lock_;
};

}  // namespace kiln
