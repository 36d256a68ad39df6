#pragma once

#include <string>

#include "distributed/process_group.h"
#include "train/engine.h"
#include "train/saver.h"

namespace kiln {

/// Work between steps, such as validation. It runs after the checkpoint of its step has been taken,
/// and if it fails, the run goes on. All ranks run it, and it must fail on all or on none before
/// its last call to the team.
struct PeriodicTask {
  std::string name;
  int64_t every = 0;  ///< 0 means only after the last step, when all chores run.
  std::function<void(int64_t steps)> run;
  bool before_first_step = false;
};

struct LoopConfig {
  Schedule schedule;
  std::vector<PeriodicTask> tasks{};
  std::vector<int64_t> save_every{};  ///< Saves at the multiples of each of these but 0.
  double save_seconds = 0;            ///< Also after so long without a checkpoint; 0 for never.
  bool save_at_end = true;
};

/// Where a run's data comes from and where its results go. kiln's own runs and llm.c's differ in
/// this.
class TrainCallbacks {
 public:
  virtual ~TrainCallbacks() = default;

  /// As Loader::rows. Steps are asked for in order, once each. It must fail on all ranks or on
  /// none.
  [[nodiscard]] virtual Tensor rows(int64_t step) = 0;
  virtual void report(const StepResult& result) = 0;
  /// The step's chores are done.
  virtual void flush_metrics() {}
  /// Training stands still during this call, but not while the result runs. Empty if there is
  /// nowhere to save. All ranks are asked, and only rank 0's result runs.
  [[nodiscard]] virtual SnapshotWriter writer() = 0;
};

/// Trains to the end of the schedule, from wherever the engine stands. A stop signal or bad data
/// ends it early with an exception, after a checkpoint and on all ranks.
void train_loop(Engine& engine, TrainCallbacks& callbacks, const LoopConfig& loop,
                const distributed::ProcessGroup& group = {});

}  // namespace kiln
