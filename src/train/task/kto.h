// KTO, for answers that each have a label. With r an answer's log-probability less the reference's,
// a desirable one costs 1 − σ(β(r − z)), and an undesirable one 1 − σ(β(z − r)). z stands for the
// model's KL divergence from the reference, and has no gradient. It is the mean r of the step's
// prompts with another prompt's answer each, and at least 0.
#pragma once

#include "train/task/example_sets.h"
#include "train/task/scorer.h"

namespace kiln {

struct KtoSettings {
  float beta;
  float undesirable_weight = 1;
};

/// The mean loss of a step's answers. Its metric is `accuracy`, the share that lie on their side of
/// z.
[[nodiscard]] std::shared_ptr<const Objective> kto_objective(const KtoSettings& settings);

/// Its metric is z, as `kl`. The sets must outlive it.
[[nodiscard]] std::unique_ptr<Task> kto_task(const TaskContext& context, const ExampleSets& sets,
                                             const KtoSettings& settings,
                                             const ReferenceFor& reference_for);

}  // namespace kiln
