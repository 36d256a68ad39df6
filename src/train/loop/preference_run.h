#pragma once

#include "train/plan/run_plan.h"
#include "train/task/preferences.h"

namespace kiln {

/// The part of a run that is particular to preferences.
class PreferenceRun {
 public:
  /// If the loss has a reference, a new run scores all pairs with the engine's weights and stores
  /// the result in its directory. So no second model is kept, and a resumed run needs none.
  PreferenceRun(const RunPlan& plan, const ExampleSets& examples, const PreferenceLoss& loss,
                Engine& engine);

  [[nodiscard]] std::unique_ptr<BatchSource> batches(const BatchShare& share) const {
    return preference_batches({examples_.train, loss_, of_train_}, share);
  }
  [[nodiscard]] StepScore validate() const {
    return scorer_.evaluate({examples_.validation, loss_, of_validation_});
  }

 private:
  const ExampleSets& examples_;
  PreferenceLoss loss_;
  PairScorer scorer_;
  std::vector<float> of_train_, of_validation_;  ///< The references.
};

}  // namespace kiln
