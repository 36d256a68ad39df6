// DPO, IPO, SimPO and ORPO. ops/preference.h has their formulas.
#pragma once

#include "data/examples.h"
#include "distributed/process_group.h"
#include "train/task/batch_source.h"
#include "train/task/objective.h"

namespace kiln {

/// A set of preferences, and how they are learned.
struct Preferences {
  const Examples& examples;
  PreferenceLoss loss;
  /// Each pair's `reference`. Without them it is 0.
  std::span<const float> references{};
};

/// `Objective::backward` for a loss on the batch's `pairs`. A token's weight depends on the losses
/// of its whole pair, so the head runs twice: for those losses, and then for the gradient.
[[nodiscard]] Tensor pair_loss_backward(Executor& executor, const Weights& w, const Batch& batch,
                                        const Tensor& hidden, const Tensor& losses,
                                        const Pass& pass, const PreferenceLoss& loss);

/// The mean loss of a step's pairs. Its metrics are `margin`, which is the mean of β · Δ, and
/// `accuracy`, the share of pairs in which Δ is above 0.
[[nodiscard]] std::shared_ptr<const Objective> preference_objective(const PreferenceLoss& loss);

/// What the preferences refer to must outlive it.
[[nodiscard]] std::unique_ptr<BatchSource> preference_batches(const Preferences& preferences,
                                                              const BatchShare& share);

/// The model, and the size of the batches that the group's ranks share out.
struct PairScorer {
  Executor& executor;
  const Weights& weights;
  int64_t batch, seq;
  const distributed::ProcessGroup& group;

  /// The objective over the whole set.
  [[nodiscard]] StepScore evaluate(const Preferences& preferences) const;
  /// Each pair's chosen − rejected, to serve as `references` later.
  [[nodiscard]] std::vector<float> differences(const Preferences& preferences) const;
};

}  // namespace kiln
