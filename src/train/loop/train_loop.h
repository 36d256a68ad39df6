#pragma once

#include <string>

#include "distributed/process_group.h"
#include "kiln/error.h"
#include "train/loop/engine.h"
#include "train/loop/saver.h"

namespace kiln {

/// Work between steps, such as validation. It runs after the checkpoint of its step has been taken.
/// If it throws anything but `Diverged`, the loop warns and goes on. Every rank runs it, so a task
/// that fails on one rank alone must not skip a collective that the others are waiting in.
struct PeriodicTask {
  std::string name;
  int64_t every = 0;  ///< Steps between runs, or 0. Every task also runs after the last step.
  std::function<void(int64_t steps)> run;
  bool before_first_step = false;
  bool on_resuming = false;  ///< It also runs at the step that the loop starts from.
};

struct LoopConfig {
  Schedule schedule;
  std::vector<PeriodicTask> tasks{};
  std::vector<int64_t> save_every{};  ///< Saves at the multiples of each of these, other than 0.
  double save_seconds = 0;  ///< Also saves after this long without a checkpoint; 0 for never.
  bool save_at_end = true;
};

/// Says where a run's results go. `kiln train` and the llm.c mode
/// each have their own.
class TrainCallbacks {
 public:
  virtual ~TrainCallbacks() = default;

  virtual void report(const StepResult& result) = 0;
  /// Called when the latest step's periodic tasks are done, so that its metrics are complete.
  virtual void flush_metrics() {}
  /// Whether a periodic task has ended the run at this step. All ranks must answer alike.
  [[nodiscard]] virtual bool has_ended_early() const { return false; }
  /// Returns the function that writes this step's checkpoint, or an empty one if there is nowhere
  /// to save. Every rank is asked, but only rank 0's function is called. That may happen on another
  /// thread while training goes on, so it must hold a copy of anything that changes.
  [[nodiscard]] virtual SnapshotWriter writer() = 0;
};

/// The loop calls this before each step and each periodic task. It returns 0 to go on, or else the
/// number of the signal that asks the run to stop, such as SIGTERM.
using StopCheck = std::function<int()>;

/// The run was asked to stop, and did so in good order.
class Interrupted : public Error {
 public:
  Interrupted(int number, const std::string& message) : Error(message), signal(number) {}
  int signal;  ///< What the `StopCheck` returned.
};

/// The model's losses are no longer finite.
class Diverged : public Error {
 public:
  explicit Diverged(const std::string& sign)
      : Error("training diverged: " + sign + "; try a lower learning rate") {}
};

/// Throws `Diverged` unless the loss is finite.
void require_finite_validation(double loss, int64_t step);

/// Trains from the engine's current step to the end of the schedule. If any rank is asked to stop
/// or reads bad data, all ranks save a checkpoint and throw `Interrupted` or `InputError`.
void train_loop(Engine& engine, BatchSource& batches, TrainCallbacks& callbacks,
                const LoopConfig& loop, const distributed::ProcessGroup& group = {},
                const StopCheck& should_stop = {});

}  // namespace kiln
