#pragma once

// From a length or a budget to the size of a run: its preset, its step and the number of steps.

#include "train/plan/run_plan.h"

namespace kiln {

/// The fact in run.json that turns --minutes into steps.
inline constexpr const char* kStepTimeFact = "ms per step";

/// Returns the plan with its `step`, `steps_per_epoch` and `settings.steps`. For a preset that
/// starts, it also sets what depends on the run's length, which may include the model. With
/// --minutes it times some steps. All ranks must call it.
[[nodiscard]] RunPlan sized(RunPlan plan);

}  // namespace kiln
