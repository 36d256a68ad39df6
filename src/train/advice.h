#pragma once

#include "train/run_plan.h"

namespace kiln {

/// Prints a notice for each setting that will likely waste a run from scratch.
void advise_on(const RunPlan& plan, bool chose_warmup);

}  // namespace kiln
