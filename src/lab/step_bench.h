#pragma once

#include "data/token_stream.h"
#include "lab/cost.h"
#include "train/loop/engine.h"

namespace kiln::lab {

struct StepBench {
  StepSettings step;
  TokenStream data;
  int64_t warmup = 5;
  int64_t steps = 30;
};

struct StepTiming {
  double milliseconds = 0;  ///< The median.
  double loss = 0;          ///< The last.
  int64_t memory_bytes = 0;
};

/// Times whole training steps, with the loader running.
[[nodiscard]] StepTiming time_steps(const Compute& compute, const WeightSource& host,
                                    const StepBench& bench);

/// One step's share of a kernel.
struct OpProfile {
  std::string kernel, variant;
  int64_t calls = 0;
  double milliseconds = 0;
  double floor_milliseconds = 0;
};

/// Times each op of the steps, run eagerly on one stream. The slowest comes first.
[[nodiscard]] std::vector<OpProfile> profile_steps(Compute compute, const WeightSource& host,
                                                   StepBench bench, const Ceilings& ceilings);

}  // namespace kiln::lab
