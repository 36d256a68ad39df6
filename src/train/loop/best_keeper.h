#pragma once

#include "train/loop/saver.h"
#include "train/plan/run_plan.h"

namespace kiln {

/// Follows a run's validation losses, and keeps a copy of the model with the lowest. All ranks must
/// make the same calls.
class BestKeeper {
 public:
  explicit BestKeeper(const RunPlan& plan) : plan_(plan), best_(plan.best) {}

  /// Takes the loss of the engine's present weights. A copy is written in the background.
  void add(Engine& engine, double val_loss);
  /// Waits for that write. If it has failed the run goes on, since a later best model makes up
  /// for it.
  void finish() { saver_.finish(); }
  /// Waits, and fails if the latest best model could not be written.
  void require_saved();

  [[nodiscard]] const std::optional<BestModel>& best() const { return best_; }

 private:
  const RunPlan& plan_;
  std::optional<BestModel> best_;
  std::string failure_;  ///< Why the latest write failed. It is read only after `finish`.
  Saver saver_;
};

}  // namespace kiln
