// What a mixture of experts adds to training: the balancing loss, its metrics, and FP8.

#include <map>

#include "lab/compare.h"
#include "lab/whole_pass.h"
#include "model/expert_load.h"
#include "ops/cross_entropy.h"
#include "support.h"
#include "train/loop/engine.h"

namespace kiln::test {
namespace {

using Metrics = std::map<std::string, double>;

TEST(ExpertMetrics, AreThoseOfTheirDefinitions) {
  // Two layers of four experts, for four tokens with one pick each. The second layer uses one
  // expert.
  std::vector<float> load{1, 1, 1, 1, 1, 1, 1, 1, 4, 0, 0, 0, 3, 1, 0, 0};
  const auto found = expert_metrics({load.data(), {1, 2, 2, 4}, DType::kF32});
  EXPECT_EQ(Metrics(found.begin(), found.end()),
            (Metrics{{"balance_loss", 4.0 * (5 * 4 + 2 + 1 + 1) / 64},
                     {"expert_overload", 2.5},
                     {"idle_experts", 3.0 / 8}}));
}

class Experts : public TargetTest {
 protected:
  struct Outcome {
    Metrics metrics;
    HostWeights grads;
  };

  static Outcome train(const WeightSource& weights, const Batch& batch, StepSettings settings = {},
                       int64_t steps = 1, const Compute& on = compute()) {
    settings.batch = batch.tokens.rows() / settings.micro_batches;
    settings.seq = batch.tokens.cols();
    Engine engine(on, weights, settings);
    Metrics metrics;
    engine.run(
        steps, [&](int64_t) { return batch; }, {.decay = Decay::kConstant, .peak = 3e-3},
        [&](const StepResult& result) {
          metrics = {result.metrics.begin(), result.metrics.end()};
        });
    return {metrics, lab::download_gradients(*on.backend, engine.state().weights)};
  }
};

TEST_P(Experts, PaddingCountsNeitherInTheLoadNorInTheGradient) {
  const HostWeights weights = noisy_weights(kGptOss);
  const Batch batch = random_batch(kGptOss, 1, 64);
  // The first tokens are a prompt, which has no targets and still counts.
  std::ranges::fill(elements<int32_t>(batch.targets).first(9), kNoTarget);
  std::ranges::fill(elements<int32_t>(batch.targets).last(20), kNoTarget);
  const Outcome before = train(weights, batch, {.balance_weight = 1});
  std::ranges::fill(elements<int32_t>(batch.tokens).last(20), 0);
  const Outcome after = train(weights, batch, {.balance_weight = 1});
  // The padding changes the sizes of the experts' matmuls, and with those the order of BLAS's sums.
  constexpr double kRoundoff = 0x1p-16;
  for (const auto& [name, value] : before.metrics)
    EXPECT_NEAR(after.metrics.at(name), value, kRoundoff) << name;
  const char* router = "blocks.1.router.weight";
  EXPECT_LT(lab::compare_to_scale(after.grads[router], before.grads[router], 1).rmse, kRoundoff);
  batch.targets.as<int32_t>()[63] = 0;
  EXPECT_GT(std::abs(train(weights, batch).metrics.at("balance_loss") -
                     before.metrics.at("balance_loss")),
            64 * kRoundoff);
}

TEST_P(Experts, TheBalancingLossEvensOutRoutersThatStartWithFavourites) {
  const HostWeights weights = noisy_weights(kGptOss);
  for (const char* bias : {"blocks.0.router.bias", "blocks.1.router.bias"})
    std::fill_n(weights[bias].as<float>(), 2, 1.0F);
  const Batch batch = random_batch(kGptOss, 4, 64);
  const auto loss_after = [&](double weight) {
    return train(weights, batch, {.micro_batches = 2, .balance_weight = weight}, 20)
        .metrics.at("balance_loss");
  };
  // Even use gives the number of picks, which is 2.
  EXPECT_LT(loss_after(1) - 2, (loss_after(0) - 2) / 4);
}

TEST_P(Experts, InFp8ErrAboutAsMuchAsItsRoundings) {
  if (!can_train_in_fp8()) GTEST_SKIP() << "this GPU has no FP8";
  const Compute in_fp8 = compute_in_fp8();
  const Config config = with_fixed_routes(kQwen35Moe);
  const HostWeights weights = noisy_weights(config);
  const Batch batch = random_batch(config, 2, 64);
  const HostWeights exact = train(weights, batch).grads;
  const HostWeights found = train(weights, batch, {}, 1, in_fp8).grads;
  for (const char* name : {"blocks.0.experts_up.weight", "blocks.1.experts_up.weight",
                           "blocks.1.experts_down.weight"}) {
    // A value errs by up to 2⁻⁴ in E4M3 and 2⁻³ in E5M2, and by 1/√3 of that on average. A gradient
    // passes at most 24 casts of the one kind and 6 of the other.
    const double error = lab::compare_to_scale(found[name], exact[name], 1).rmse;
    EXPECT_LT(error, std::sqrt((24 * 0x1p-8 + 6 * 0x1p-6) / 3)) << name;
    EXPECT_GT(error, 0x1p-6) << name;
  }
}

INSTANTIATE_TEST_SUITE_P(On, Experts, testing::Values(kCpu, kGpuBf16),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace kiln::test
