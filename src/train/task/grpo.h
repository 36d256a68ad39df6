// GRPO. The model answers each prompt several times, and moves towards the answers whose reward is
// above their group's mean. Each batch of answers serves one update, so the policy's ratio to the
// old one is 1 and nothing is ever clipped. There is no reference model, and no KL term.
#pragma once

#include "infer/rewards.h"
#include "train/task/rollouts.h"

namespace kiln {

/// Its metric is `sampler_gap`: by how much the sampler's and the trainer's log-probabilities of a
/// token differ on average.
[[nodiscard]] std::shared_ptr<const Objective> grpo_objective();

/// Each reward less its group's mean, over a deviation. A reward that is missing counts for
/// neither, and gets 0.
[[nodiscard]] std::vector<double> advantages_of(const std::vector<std::optional<double>>& rewards,
                                                const GrpoSettings& settings);

/// A batch rejects a run whose first steps all have nothing to learn from, and a failed reward
/// program. The validation loss is the mean reward of greedy answers, with a minus. The sets must
/// outlive it.
[[nodiscard]] std::unique_ptr<Task> grpo_task(const TaskContext& context, const ExampleSets& sets,
                                              const GrpoSettings& settings);

}  // namespace kiln
