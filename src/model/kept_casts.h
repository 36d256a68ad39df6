// A frozen matrix and its scale never change, so its two casts to FP8 can be made once. They take
// two bytes for each weight, and have the bits that each use would otherwise compute.
#pragma once

#include "model/weights.h"

namespace kiln {

/// Gives the frozen matrices of the token mixers and the dense MLPs room for their casts.
void allocate_kept_casts(const Executor& executor, Weights& w);

/// Once the scales are known. Each matrix's largest magnitude goes to its amax, as in a step.
void fill_kept_casts(Executor& executor, const Weights& w);

}  // namespace kiln
