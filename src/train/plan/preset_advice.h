#pragma once

#include "train/plan/run_plan.h"

namespace kiln {

/// Prints a notice for each setting that will likely waste a new run of a k preset.
void advise_on_preset(const RunPlan& plan);

}  // namespace kiln
