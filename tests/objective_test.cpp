// An objective other than the mean cross-entropy, through the engine.

#include "train/task/objective.h"

#include <cmath>
#include <numeric>

#include "core/host_tensor.h"
#include "lab/compare.h"
#include "lab/whole_pass.h"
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

/// A loss on pairs, with or without sharing. It notes the tokens that its micro-batches ran on.
class Counting final : public Objective {
 public:
  Counting(bool shares, std::vector<int64_t>& tokens) : shares_(shares), tokens_(tokens) {}

  [[nodiscard]] bool takes_pairs() const override { return true; }
  [[nodiscard]] bool shares_prefixes() const override { return shares_; }
  void weigh(const Batch& /*batch*/) const override {}
  [[nodiscard]] Tensor backward(Executor& executor, const Weights& w, const Batch& batch,
                                const Tensor& hidden, const Tensor& losses,
                                const Pass& pass) const override {
    if (!executor.dry()) tokens_.push_back(hidden.rows());
    // IPO's weights are linear in the losses, so they magnify no rounding.
    return pair_loss_backward(executor, w, batch, hidden, losses, pass, {PreferenceKind::kIpo, 1});
  }
  [[nodiscard]] StepScore score(const Batch& /*batch*/, const Tensor& losses) const override {
    return {std::accumulate(losses.as<float>(), losses.as<float>() + losses.size(), 0.0)};
  }

 private:
  bool shares_;
  std::vector<int64_t>& tokens_;
};

/// Three micro-batches of two rows, of which the second is empty. Each row has two sequences of 60
/// tokens, whose first 40 are the same in all but the last row, which leaves that prompt after 7.
Batch answers_to_one_prompt(const Config& config) {
  const Batch random = random_batch(config, 6, 128);
  Batch batch = Batch::of_planes(host_tensor(Batch::planes_shape(6, 128, true, true), DType::kI32));
  for (int32_t at = 0; at < 6 * 128; ++at) {
    const int32_t t = at % 128 % 60;
    const bool is_scored = t >= 40 && at / 256 != 1;
    batch.tokens.as<int32_t>()[at] =
        random.tokens.as<int32_t>()[t < (at / 128 == 5 ? 7 : 40) ? t : at];
    batch.targets.as<int32_t>()[at] = is_scored ? random.targets.as<int32_t>()[at] : kNoTarget;
    batch.positions.as<int32_t>()[at] = t;
    batch.sequence_starts.as<int32_t>()[at] = batch.pairs.starts.as<int32_t>()[at] = at % 128 - t;
    batch.pairs.sides.as<float>()[at] = is_scored ? 0.05F : 0;
    batch.pairs.shares.as<float>()[at] = t == 0 ? static_cast<float>(at % 7 - 3) / 100 : 0;
  }
  return batch;
}

bool all_but_the_head(const Parameter& parameter) { return !parameter.is_vocabulary(); }

TEST_P(Objectives, SharedPromptsAndAHeadThatRunsOnceLeaveTheGradientsAsTheyWere) {
  Config mixture = with_fixed_routes(kGptOss);
  mixture.balance_weight = 0.1;
  for (const Config& config : {kSmall, kQwen35, kGemma4, mixture}) {
    std::vector<int64_t> tokens;
    const auto step = [&](const Compute& on, bool shares, TrainableFilter trains) {
      tokens.clear();
      Engine engine(on, noisy_weights(config),
                    {.batch = 2,
                     .seq = 128,
                     .micro_batches = 3,
                     .packed = true,
                     .trains = std::move(trains),
                     .objective = std::make_shared<Counting>(shares, tokens)});
      double loss = 0;
      engine.run(
          1, [&](int64_t) { return answers_to_one_prompt(config); }, {.decay = Decay::kConstant},
          [&](const StepResult& result) { loss = result.loss; });
      return std::pair(loss, lab::download_gradients(*on.backend, engine.state().weights));
    };
    const auto [exact_loss, exact] = step(compute_for(kCpu), false, all_trainable);
    const bool is_fp32 = compute().dtype == DType::kF32;
    const HostWeights in_rows = is_fp32 ? exact : step(compute(), false, all_trainable).second;
    for (const TrainableFilter& trains :
         {TrainableFilter(all_trainable), TrainableFilter(all_but_the_head)}) {
      const auto [loss, found] = step(compute(), true, trains);
      // 40 + 4 · 20 distinct tokens, and 40 + 2 · 20 + 2 · 53, rounded up. With wide heads, sharing
      // so few would take more memory than the rows do.
      EXPECT_THAT(tokens, testing::Contains(128));
      EXPECT_TRUE(config != kSmall || std::ranges::count(tokens, 192) > 0);
      EXPECT_NEAR(loss / exact_loss, 1, tolerance());
      for (const Parameter& parameter : found.parameters()) {
        if (parameter.role == Role::kConstant || !trains(parameter)) continue;
        // In bf16, the error of the step without sharing is the yardstick, as in model_test.cpp.
        EXPECT_LT(lab::compare_to_scale(found[parameter], exact[parameter], 1).rmse,
                  std::max(tolerance(),
                           2 * lab::compare_to_scale(in_rows[parameter], exact[parameter], 1).rmse))
            << to_string(config) << " " << parameter.name();
      }
    }
  }
}

KILN_ON_ALL_TARGETS(Objectives);

}  // namespace
}  // namespace kiln::test
