// An objective other than the mean cross-entropy, through the engine.

#include "train/task/objective.h"

#include <cmath>
#include <numeric>

#include "core/host_tensor.h"
#include "support.h"
#include "train/loop/engine.h"

namespace kiln::test {
namespace {

/// Σ loss_weights · cross-entropies with the weights as they are given, as a policy gradient has.
class SignedSum final : public Objective {
 public:
  void weigh(const Batch& /*batch*/) const override {}

  [[nodiscard]] Tensor backward(Executor& executor, const Weights& w, const Batch& batch,
                                const Tensor& hidden, const Tensor& losses,
                                const Pass& pass) const override {
    return cross_entropy_backward(executor, w, batch, hidden, losses, pass);
  }

  [[nodiscard]] StepScore score(const Batch& batch, const Tensor& losses) const override {
    const std::span<float> weights = elements<float>(batch.loss_weights);
    return {std::inner_product(weights.begin(), weights.end(), losses.as<float>(), 0.0),
            {{"weight", std::accumulate(weights.begin(), weights.end(), 0.0)}}};
  }
};

class Objectives : public TargetTest {
 protected:
  /// For two ways to the same result, each of which rounds about 20 times, in sums of up to 512.
  static double tolerance() {
    return (compute().dtype == DType::kBF16 ? 0x1p-8 : 0x1p-24 * std::sqrt(512)) *
           std::sqrt(2 * 20);
  }

  struct Step {
    StepResult result;
    Tensor mean;  ///< AdamW's first moment, which is linear in the gradient.
  };

  /// One step on two rows, which are two micro-batches, with a weight for each row's tokens.
  static Step step_with(
      float first, float second,
      const std::shared_ptr<const Objective>& objective = std::make_shared<SignedSum>()) {
    Batch batch = random_batch(kSmall, 2, 64);
    batch.loss_weights = host_tensor({2, 64}, DType::kF32);
    std::ranges::fill(elements<float>(batch.loss_weights.slice(0, 1)), first / 64);
    std::ranges::fill(elements<float>(batch.loss_weights.slice(1, 1)), second / 64);
    Engine engine(
        compute(), noisy_weights(kSmall),
        {.batch = 1, .seq = 64, .micro_batches = 2, .adamw = {.clip = 0}, .objective = objective});
    Step step;
    engine.run(
        1, [&](int64_t) { return batch; }, {.decay = Decay::kConstant},
        [&](const StepResult& result) { step.result = result; });
    step.mean = flattened(engine.snapshot().weights(Snapshot::Part::kExpAvg));
    return step;
  }
};

TEST_P(Objectives, ANegativeWeightTakesItsTokensGradientAway) {
  const Step first = step_with(1, 0, mean_cross_entropy());
  const Step second = step_with(0, 1, mean_cross_entropy());
  const Step both = step_with(1, -0.5F);
  EXPECT_NEAR(both.result.loss, first.result.loss - second.result.loss / 2, tolerance());
  EXPECT_THAT(both.result.metrics, testing::ElementsAre(testing::Pair("weight", 0.5)));
  double error = 0;
  double size = 0;
  for (int64_t i = 0; i < both.mean.size(); ++i) {
    const double wanted = first.mean.as<float>()[i] - double{second.mean.as<float>()[i]} / 2;
    error += std::pow(both.mean.as<float>()[i] - wanted, 2);
    size += wanted * wanted;
  }
  EXPECT_LT(std::sqrt(error / size), tolerance());
}

TEST_P(Objectives, AStepWhoseWeightsAreAll0HasNoGradient) {
  const StepResult result = step_with(0, 0).result;
  EXPECT_EQ(result.loss, 0);
  EXPECT_EQ(result.grad_norm, 0);
  EXPECT_EQ(result.skip, Skip::kNo);
}

KILN_ON_ALL_TARGETS(Objectives);

}  // namespace
}  // namespace kiln::test
