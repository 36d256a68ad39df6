#pragma once

#include <memory>
#include <string>

#include "model/transformer.h"

namespace kiln {

/// For metrics.jsonl, by name.
using Metrics = std::vector<std::pair<std::string, double>>;

/// How a step went, in an objective's own terms.
struct StepScore {
  double loss = 0;
  Metrics metrics{};
};

/// What training minimises. An objective does not change, since its ops are recorded once and
/// replayed.
class Objective {
 public:
  virtual ~Objective() = default;

  /// Whether its batches have `pairs`.
  [[nodiscard]] virtual bool takes_pairs() const { return false; }
  /// Whether its batches repeat prompts and leave room unused. They then run as a `VaryingStep`.
  [[nodiscard]] virtual bool shares_prefixes() const { return false; }
  /// A copy that has what it needs on the device, or null if it needs nothing. A dry run only takes
  /// the memory.
  [[nodiscard]] virtual std::shared_ptr<const Objective> loaded(
      const Executor& /*executor*/) const {
    return nullptr;
  }
  /// Each token's loss, for validation.
  [[nodiscard]] virtual Tensor losses(Executor& executor, const Weights& w,
                                      const Batch& batch) const {
    return compute_losses(executor, w, batch);
  }
  /// On the host, before a step: turns the loss weights that the whole step's batch came with into
  /// those of the gradient. They may be negative, or all 0.
  virtual void weigh(const Batch& batch) const = 0;
  /// On the device, for one micro-batch. See `cross_entropy_backward` for what it must fill. The
  /// check for outliers takes Σ loss_weights · losses for the step's loss.
  [[nodiscard]] virtual Tensor backward(Executor& executor, const Weights& w, const Batch& batch,
                                        const Tensor& hidden, const Tensor& losses,
                                        const Pass& pass) const = 0;
  /// On the host, after a step: from its weighed batch and the `losses` of all its tokens.
  [[nodiscard]] virtual StepScore score(const Batch& batch, const Tensor& losses) const = 0;
};

/// The weighted mean of the tokens' cross-entropies.
[[nodiscard]] std::shared_ptr<const Objective> mean_cross_entropy();

}  // namespace kiln
