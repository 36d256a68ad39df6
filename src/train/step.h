#pragma once

#include "model/gpt2.h"

namespace kiln {

struct StepSettings {
  int64_t batch = 1;  ///< Rows in a micro-batch.
  int64_t seq = 1;
  int64_t micro_batches = 1;
  float dropout = 0;
  Recompute recompute = Recompute::kNone;
  AdamWSettings adamw{};
  OutlierLimits outliers{};
  uint64_t seed = 0;
  bool graph = true;

  [[nodiscard]] int64_t rows() const { return batch * micro_batches; }
  [[nodiscard]] int64_t tokens() const { return rows() * seq; }
};

/// All that lives on the device from step to step, and the step itself.
struct TrainingState {
  /// Only allocates.
  TrainingState(const Executor& executor, const Config& config, DType dtype,
                const StepSettings& step_settings);

  /// Fills `grads` and `losses` from the first `micro_batches` in `rows`.
  void accumulate_gradients(Ops& op, int64_t micro_batches) const;
  void update(Ops& op) const;

  StepSettings settings;
  StepClock clock;
  Weights weights;  ///< In the working precision.
  Weights grads;
  Tensor master;  ///< The weights in fp32. In an fp32 run, the very same memory.
  Tensor m, v, decays;
  Tensor windows, seen;  ///< Screen's.
  Tensor verdict;        ///< The gradient's norm, then what Screen makes of it: z and `admitted`.
  Tensor rows;           ///< (2, rows, seq): tokens, then targets.
  Tensor losses;         ///< (rows, seq)
};

}  // namespace kiln
