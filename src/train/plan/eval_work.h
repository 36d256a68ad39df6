#pragma once

#include "train/plan/run_plan.h"

namespace kiln {

struct TextSample {
  std::string prompt{};
  std::string text{};      ///< The prompt, and then what the model wrote.
  std::string expected{};  ///< The data's own answer, if it has one.
};

/// Continues the opening of the validation text, or answers its first example. With --val none
/// the training data serves. A dry run returns no text.
[[nodiscard]] TextSample write_sample(const RunPlan& plan, Executor& executor,
                                      const Weights& weights);

/// Returns the validation and sampling that run between steps of this size, for a dry run. It
/// refers to the plan.
[[nodiscard]] EvalWork eval_work(const RunPlan& plan, const StepSettings& sizes);

/// Returns the device memory that the run needs with steps of this size.
[[nodiscard]] int64_t device_bytes(const RunPlan& plan, const StepSettings& sizes);

}  // namespace kiln
