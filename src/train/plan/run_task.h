// From a plan to its objective and its task.
#pragma once

#include "train/plan/run_plan.h"
#include "train/task/scorer.h"

namespace kiln {

[[nodiscard]] std::shared_ptr<const Objective> objective_of(const RunPlan& plan);

[[nodiscard]] TaskContext task_context(const RunPlan& plan, const StepSettings& step,
                                       Executor& executor, const Weights& weights);

/// Null if the run needs none, since its loss is a mean over the data's own tokens. Both the plan
/// and the engine must outlive it.
[[nodiscard]] std::unique_ptr<Task> open_task(const RunPlan& plan, Engine& engine,
                                              const ReferenceFor& reference_for);

}  // namespace kiln
