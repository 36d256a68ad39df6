#pragma once

#include "train/plan/run_plan.h"

namespace kiln {

/// A few lines on what a run will do: the model, the data, the steps and the memory.
[[nodiscard]] std::string overview_of(const RunPlan& plan);
[[nodiscard]] Json overview_json(const RunPlan& plan);

}  // namespace kiln
