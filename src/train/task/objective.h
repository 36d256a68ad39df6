#pragma once

#include <memory>
#include <string>

#include "model/transformer.h"

namespace kiln {

/// How a step went, in an objective's own terms.
struct StepScore {
  double loss = 0;
  std::vector<std::pair<std::string, double>> metrics{};  ///< For metrics.jsonl, by name.
};

/// What training minimises. An objective has no state, since its ops are recorded once and
/// replayed.
class Objective {
 public:
  virtual ~Objective() = default;

  /// Whether its batches have `pairs`.
  [[nodiscard]] virtual bool takes_pairs() const { return false; }
  /// Whether a batch often ends in rows with no target. Micro-batches of those are then not run.
  [[nodiscard]] virtual bool leaves_rows_empty() const { return false; }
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
