#pragma once

#include "train/plan/run_plan.h"

namespace kiln {

/// The weights that a run starts or resumes from. Reading them in order checks them against the
/// other ranks'.
[[nodiscard]] WeightSource starting_weights(const RunPlan& plan);

}  // namespace kiln
