// DPO, IPO, SimPO and ORPO. ops/preference.h has their formulas.
#pragma once

#include "train/task/example_sets.h"
#include "train/task/scorer.h"

namespace kiln {

/// The mean loss of a step's pairs. Its metrics are `margin`, which is the mean of β · Δ, and
/// `accuracy`, the share of pairs in which Δ is above 0.
[[nodiscard]] std::shared_ptr<const Objective> preference_objective(const PreferenceLoss& loss);

/// A pair's reference is its chosen − rejected. The sets must outlive the task.
[[nodiscard]] std::unique_ptr<Task> preference_task(const TaskContext& context,
                                                    const ExampleSets& sets,
                                                    const PreferenceLoss& loss,
                                                    const ReferenceFor& reference_for);

}  // namespace kiln
