#pragma once

#include "train/run_plan.h"
#include "train/saver.h"

namespace kiln {

/// Follows a run's validation losses, and keeps a copy of the model with the lowest. All ranks must
/// make the same calls.
class BestKeeper {
 public:
  explicit BestKeeper(const RunPlan& plan) : plan_(plan), best_(plan.best) {}

  /// Takes the loss of the engine's present weights. A copy is written in the background.
  void add(Engine& engine, double val_loss);
  /// Waits for that write. If it has failed, this only warns, since the run itself is unharmed.
  void finish();

  [[nodiscard]] const std::optional<BestModel>& best() const { return best_; }

 private:
  const RunPlan& plan_;
  std::optional<BestModel> best_;
  Saver saver_;
};

}  // namespace kiln
