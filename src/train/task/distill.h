// Distillation. At each scored token, the student learns the teacher's whole distribution.
// ops/divergence.h has the formula. The tokens are the data's, or answers that the student writes.
#pragma once

#include "infer/loaded_model.h"
#include "train/task/rollouts.h"

namespace kiln {

/// Rejects a teacher that cannot read the student's tokens, or rows of `seq`.
void check_teacher(const ModelSource& teacher, const Config& student, const Tokenizer& tokenizer,
                   int64_t seq);

/// The mean divergence over the scored tokens.
[[nodiscard]] std::shared_ptr<const Objective> distillation_objective(InferenceWeights teacher,
                                                                      DivergenceForm form);

/// Teaches on the student's own answers. `objective` has its teacher loaded, and like the sets must
/// outlive the task.
[[nodiscard]] std::unique_ptr<Task> own_answers_task(const TaskContext& context,
                                                     const ExampleSets& sets,
                                                     const GrpoSettings& settings,
                                                     const Objective& objective);

}  // namespace kiln
