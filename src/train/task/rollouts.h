#pragma once

#include "infer/judge.h"
#include "infer/step_runner.h"
#include "settings/grpo_settings.h"
#include "train/task/example_sets.h"
#include "train/task/task.h"

namespace kiln {

/// An answer that the model has written.
struct Rollout {
  int64_t problem = 0;
  std::vector<int32_t> ids{};
  std::vector<float> logprobs{};  ///< The sampler's.
  bool is_cut = false;
  Scores rewards{};  ///< Each --reward's, before its weight.
};

/// The rows of `seq` that a step needs if each answer is as long as it may be.
[[nodiscard]] int64_t most_rows(const ExampleSets& problems, const GrpoSettings& settings);

/// Samples from the weights as they train, with a cache in the memory that a step's activations
/// have left.
class Rollouts {
 public:
  /// A problem to answer, and the number of its answer's random stream.
  struct Draw {
    int64_t problem, sample;
  };

  /// The sets must outlive it.
  Rollouts(const TaskContext& context, const ExampleSets& sets, GrpoSettings settings);

  /// This rank's groups of a step. Each later `round` has other problems in their places.
  [[nodiscard]] std::vector<Draw> own_draws(int64_t step, int64_t round = 0) const;
  /// With a judge, the answers get their rewards. A dry run only takes the memory.
  [[nodiscard]] std::vector<Rollout> sample(const Examples& problems,
                                            const std::vector<Draw>& draws, float temperature,
                                            const Judge* judge = nullptr) const;
  /// The answers of all ranks, in their order.
  [[nodiscard]] std::vector<Rollout> gathered(std::vector<Rollout> own) const;
  /// One answer to each validation problem. All ranks must call it.
  [[nodiscard]] std::vector<Rollout> sample_validation(float temperature,
                                                       const Judge* judge = nullptr) const;

  /// A step's batch, with loss weights of 0. Each answer is a pair with this share, whose reference
  /// is the sampler's log-probability. One with a share of 0 is left out.
  [[nodiscard]] Batch packed(const std::vector<Rollout>& answers,
                             const std::vector<double>& shares) const;

 private:
  TaskContext context_;
  const ExampleSets& sets_;
  GrpoSettings settings_;
  int64_t longest_;
  std::shared_ptr<StepRunner::Recordings> recordings_ = std::make_shared<StepRunner::Recordings>();
};

/// `answer_tokens`, `truncated` and `entropy`.
[[nodiscard]] Metrics length_metrics(const std::vector<Rollout>& answers);

}  // namespace kiln
