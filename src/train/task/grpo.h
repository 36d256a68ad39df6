// GRPO. The model answers each prompt several times, and moves towards the answers whose reward is
// above their group's mean. Each batch of answers serves one update, so the policy's ratio to the
// old one is 1 and nothing is ever clipped. There is no reference model, and no KL term.
#pragma once

#include "infer/batch_limits.h"
#include "infer/rewards.h"
#include "settings/grpo_settings.h"
#include "train/task/batch_source.h"
#include "train/task/objective.h"

namespace kiln {

/// Its metric is `sampler_gap`: by how much the sampler's and the trainer's log-probabilities of a
/// token differ on average.
[[nodiscard]] std::shared_ptr<const Objective> grpo_objective();

/// Each reward less its group's mean, over a deviation. A reward that is missing counts for
/// neither, and gets 0.
[[nodiscard]] std::vector<double> advantages_of(const std::vector<std::optional<double>>& rewards,
                                                const GrpoSettings& settings);

/// The rows of `seq` that a step needs if each answer is as long as it may be.
[[nodiscard]] int64_t most_rows(const Examples& problems, const GrpoSettings& settings,
                                int64_t seq);

/// Makes each step's batch from what the weights write as they are then.
class Rollouts final : public BatchSource {
 public:
  using Metrics = std::vector<std::pair<std::string, double>>;

  /// All but the settings and the share must outlive it.
  Rollouts(Executor& executor, const Weights& weights, const Examples& problems,
           const GrpoSettings& settings, const BatchShare& share);

  /// Rejects a run whose first steps all have nothing to learn from, and a failed reward program.
  [[nodiscard]] Batch batch(int64_t step) override;
  /// Of a step whose batch has been made. Each can be taken once.
  [[nodiscard]] Metrics take_metrics(int64_t step);
  /// The mean reward of greedy answers to other problems. A dry run only takes the memory.
  [[nodiscard]] double mean_reward(const Examples& problems) const;

 private:
  struct Answer;

  [[nodiscard]] std::vector<Answer> answer(const Examples& problems,
                                           const std::vector<int64_t>& indices, float temperature,
                                           int64_t first_sample) const;
  [[nodiscard]] Metrics metrics_of(const std::vector<Answer>& answers,
                                   const std::vector<double>& advantages) const;
  [[nodiscard]] Batch packed(const std::vector<Answer>& answers,
                             const std::vector<double>& advantages) const;

  Executor& executor_;
  const Weights& weights_;
  const Examples& problems_;
  GrpoSettings settings_;
  BatchShare share_;
  std::vector<Reward> rewards_;
  std::optional<ChatTemplate> chat_;
  std::map<int64_t, Metrics> metrics_;
  int64_t silent_steps_ = 0;  ///< From the run's first on, with no advantage.
};

}  // namespace kiln
