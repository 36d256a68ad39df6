#include <numeric>

#include "core/host_tensor.h"
#include "train/task/objective.h"

namespace kiln {
namespace {

class MeanCrossEntropy final : public Objective {
 public:
  void weigh(const Batch& batch) const override { normalise_loss_weights(batch); }

  [[nodiscard]] Tensor backward(Executor& executor, const Weights& w, const Batch& batch,
                                const Tensor& hidden, const Tensor& losses,
                                const Pass& pass) const override {
    return cross_entropy_backward(executor, w, batch, hidden, losses, pass);
  }

  /// The weights were rounded to fp32, so their sum is not quite 1.
  [[nodiscard]] StepScore score(const Batch& batch, const Tensor& losses) const override {
    const std::span<float> values = elements<float>(losses);
    const std::span<float> weights = elements<float>(batch.loss_weights);
    double total = 0;
    for (std::size_t i = 0; i < values.size(); ++i) total += double{weights[i]} * values[i];
    return {total / std::accumulate(weights.begin(), weights.end(), 0.0)};
  }
};

}  // namespace

std::shared_ptr<const Objective> mean_cross_entropy() {
  return std::make_shared<MeanCrossEntropy>();
}

}  // namespace kiln
