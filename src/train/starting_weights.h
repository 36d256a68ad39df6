#pragma once

#include "train/run_plan.h"

namespace kiln {

/// The weights that a run starts or resumes from. Reading them in order checks them: against the
/// other ranks', and for a stop token that the model could not learn.
[[nodiscard]] WeightSource starting_weights(const RunPlan& plan);

}  // namespace kiln
