#pragma once

#include "core/numeric.h"

namespace kiln {

/// What changes from step to step. Ops point to it, and a replayed graph reads it afresh.
struct StepClock {
  uint64_t seed = 0;
  int64_t step = 0;  ///< From 0.
  float learning_rate = 0;
};

}  // namespace kiln
