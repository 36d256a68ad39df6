#include "train/loop/engine.h"

#include <cmath>
#include <numeric>

#include "data/loader.h"
#include "infer/evaluate.h"
#include "lab/verify.h"
#include "lab/whole_pass.h"
#include "ops/attention.h"
#include "ops/cross_entropy.h"
#include "support.h"

namespace kiln::test {
namespace {

TokenStream random_stream(const Config& config, int64_t size = 20000) {
  return {lab::random_tokens({size}, config.vocab, Random(3, Purpose::kLab)), config.vocab};
}

struct Outcome {
  std::vector<double> losses;
  std::vector<float> norms;
  Tensor master, rounded, grads;
};

Outcome train(const Compute& compute, const StepSettings& settings, int64_t steps,
              const Config& config = kSmall, double rate = 1e-3) {
  Loader loader(random_stream(config), settings.rows(), settings.seq, settings.seed);
  Engine engine(compute, noisy_weights(config), settings);
  Outcome outcome;
  engine.run(
      steps, [&](int64_t step) { return Batch::of_rows(loader.rows(step)); },
      {.peak = rate, .steps = steps},
      [&](const StepResult& result) {
        outcome.losses.push_back(result.loss);
        outcome.norms.push_back(result.grad_norm);
      });
  if (!config.lora) outcome.master = flattened(engine.snapshot().weights());
  outcome.rounded = compute.backend->download(engine.state().weights.buffers.trainable.flat);
  outcome.grads = compute.backend->download(engine.state().optimizer.grads());
  return outcome;
}

void expect_same_bits(const Outcome& a, const Outcome& b) {
  EXPECT_EQ(a.losses, b.losses);
  EXPECT_EQ(a.norms, b.norms);
  EXPECT_TRUE(same_bytes(a.master, b.master));
  EXPECT_TRUE(same_bytes(a.rounded, b.rounded));
}

class Training : public TargetTest {};

TEST_P(Training, OneSeedGivesTheSameBitsAndAnotherDoesNot) {
  Config config = kSmall;
  config.context = 640;  // Long enough that several blocks add to one tile of dQ.
  StepSettings settings{.batch = 3, .seq = 640, .seed = 1};
  const Outcome first = train(compute(), settings, 4, config);
  expect_same_bits(first, train(compute(), settings, 4, config));
  settings.seed = 2;
  EXPECT_NE(first.losses, train(compute(), settings, 4, config).losses);
}

TEST_P(Training, ReplayEqualsEagerOverFiftyStepsWithDropoutAndAccumulation) {
  if (!GetParam().gpu) GTEST_SKIP() << "the CPU has no graphs";
  for (const auto& [config, dropout] : {std::pair{kSmall, 0.0F},
                                        {kSmall, 0.1F},
                                        {kQwen3, 0.1F},
                                        {kGranite, 0.1F},
                                        {kOlmo3, 0.0F},
                                        {kOlmo3, 0.1F},
                                        {kQwen35, 0.0F},
                                        {kGemma4, 0.1F},
                                        {kQwen3Moe, 0.0F},
                                        {kQwen35Moe, 0.1F},
                                        {kGptOss, 0.0F},
                                        {kGemma4Moe, 0.1F}}) {
    StepSettings settings{.batch = 2, .seq = 64, .micro_batches = 3, .dropout = dropout};
    const Outcome replayed = train(compute(), settings, 50, config);
    settings.graph = false;
    expect_same_bits(replayed, train(compute(), settings, 50, config));
  }
}

TEST_P(Training, RecomputingAndTheSideStreamChangeNoBit) {
  for (const auto& [config, dropout] : {std::pair{kSmall, 0.0F},
                                        {kSmall, 0.1F},
                                        {kQwen3, 0.1F},
                                        {kGranite, 0.1F},
                                        {kOlmo3, 0.0F},
                                        {kOlmo3, 0.1F},
                                        {kQwen35, 0.0F},
                                        {kGemma4, 0.1F},
                                        {kQwen3Moe, 0.0F},
                                        {kQwen35Moe, 0.1F},
                                        {kGptOss, 0.0F},
                                        {kGemma4Moe, 0.1F}}) {
    StepSettings settings{.batch = 2, .seq = 64, .micro_batches = 3, .dropout = dropout};
    const Outcome plain = train(compute(), settings, 2, config);
    Compute one_stream = compute();
    one_stream.options.side_stream = false;
    expect_same_bits(plain, train(one_stream, settings, 2, config));
    for (const Recompute level :
         {Recompute::kNorms, Recompute::kMlp, Recompute::kLinear, Recompute::kBlock}) {
      settings.recompute = level;
      expect_same_bits(plain, train(compute(), settings, 2, config));
    }
  }
}

TEST_P(Training, OffloadingAndStreamingChangeNoBit) {
  Config deep = kQwen3;
  deep.layers = 5;  // Each slot then holds several blocks in turn.
  Config adapted = deep;
  adapted.lora = {.rank = 8, .alpha = 16};
  for (const Config& config : {deep, adapted, kSmall, kQwen35Moe, kGemma4}) {
    for (const int64_t micro_batches : {1, 3}) {
      StepSettings settings{.batch = 1, .seq = 64, .micro_batches = micro_batches};
      if (compute().dtype == DType::kBF16 && micro_batches == 1)
        settings.optimizer_state = DType::kBF16;
      const Outcome plain = train(compute(), settings, 3, config);
      const bool trains_all = !config.lora;
      for (const Offload offload :
           {Offload{.optimizer = true}, Offload{.optimizer = trains_all, .weights = true},
            Offload{true, trains_all, true}, Offload{true, trains_all, true, true}}) {
        settings.offload = offload;
        if (offload.activations) settings.recompute = Recompute::kBlock;
        const Outcome offloaded = train(compute(), settings, 3, config);
        EXPECT_EQ(plain.losses, offloaded.losses);
        EXPECT_EQ(plain.norms, offloaded.norms);
        const auto trained = trains_all ? &Outcome::master : &Outcome::rounded;
        EXPECT_TRUE(same_bytes(plain.*trained, offloaded.*trained));
      }
    }
  }
}

TEST_P(Training, ALateUpdateComesBeforeAnyOtherUseOfTheWeights) {
  Config deep = kQwen3;
  deep.layers = 5;
  const auto losses_between_steps = [&](Offload offload) {
    const StepSettings settings{
        .batch = 1, .seq = 64, .rate_factors = {.embedding = 3}, .offload = offload};
    Loader loader(random_stream(deep), 1, 64, 0);
    const auto batch_of = [&](int64_t step) { return Batch::of_rows(loader.rows(step)); };
    const auto score = [&](Executor& executor, const Weights& w) {
      return compute_losses(executor, w, upload_batch(executor, batch_of(9), deep));
    };
    Engine engine(compute(), noisy_weights(deep), settings, score);
    EXPECT_EQ(engine.state().late_update != nullptr, offload.late_update);
    std::vector<float> all;
    for (const int64_t steps : {2, 3, 6}) {
      engine.run(steps, batch_of, {.peak = 1e-2, .steps = 6}, [](const StepResult&) {});
      const Tensor losses =
          compute().backend->download(score(engine.executor(), engine.state().weights));
      std::ranges::copy(elements<float>(losses), std::back_inserter(all));
    }
    return all;
  };
  EXPECT_EQ(losses_between_steps({}), losses_between_steps({false, true, true, true}));
}

TEST_P(Training, KeptCastsOfAFrozenBaseChangeNoBit) {
  if (!can_train_in_fp8()) GTEST_SKIP() << "this GPU has no FP8";
  const Compute in_fp8 = compute_in_fp8();
  Config adapted = kQwen3;
  adapted.lora = {.rank = 8, .alpha = 16};
  const StepSettings keeping{.batch = 2, .seq = 64};
  const StepSettings casting{.batch = 2, .seq = 64, .recompute = Recompute::kNorms, .graph = false};
  for (const StepSettings& settings : {keeping, casting}) {
    const Engine engine(in_fp8, noisy_weights(adapted), settings);
    EXPECT_EQ(static_cast<bool>(engine.state().weights.blocks[0].mlp.up.matrix.kept_columns),
              settings.recompute == Recompute::kNone);
  }
  // A scale whose history faded would show within these steps.
  const Outcome kept = train(in_fp8, keeping, 20, adapted);
  const Outcome cast = train(in_fp8, casting, 20, adapted);
  EXPECT_EQ(kept.losses, cast.losses);
  EXPECT_EQ(kept.norms, cast.norms);
  EXPECT_TRUE(same_bytes(kept.rounded, cast.rounded));
  EXPECT_TRUE(same_bytes(kept.grads, cast.grads));
}

TEST_P(Training, RecomputingSavesMemoryDownToOneTensorABlock) {
  const auto bytes = [&](Recompute level, int64_t layers) {
    Config config = kSmall;
    config.layers = layers;
    const auto with_batch = [&](int64_t batch) {
      return training_bytes(compute(), config, {.batch = batch, .seq = 64, .recompute = level});
    };
    return static_cast<double>(with_batch(8192) - with_batch(4096));
  };
  const auto tensor =
      static_cast<double>(int64_t{4096} * 64 * kSmall.channels * size_of(compute().dtype));
  for (const auto& [level, tensors] : {std::pair{Recompute::kNone, 16},
                                       {Recompute::kNorms, 14},
                                       {Recompute::kMlp, 6},
                                       {Recompute::kLinear, 2},
                                       {Recompute::kBlock, 1}}) {
    // Statistics for each row, and gaps between tensors, come on top.
    EXPECT_NEAR((bytes(level, 72) - bytes(level, 8)) / 64 / tensor, tensors, 0.25);
  }
}

TEST_P(Training, MicroBatchesAddUpToTheWholeBatch) {
  const Outcome whole = train(compute(), {.batch = 6, .seq = 64}, 1);
  const Outcome parts = train(compute(), {.batch = 2, .seq = 64, .micro_batches = 3}, 1);
  // Another batch size may round each of about 20 kernels on a gradient's path differently.
  const double roundoff = compute().dtype == DType::kBF16 ? 0x1p-8 : 0x1p-24 * std::sqrt(6 * 64);
  EXPECT_LT(lab::compare_to_scale(parts.grads, whole.grads, 1).rmse, roundoff * std::sqrt(20));
  EXPECT_NEAR(parts.losses[0], whole.losses[0], roundoff);
}

TEST_P(Training, MasksDifferBetweenStepsAndMicroBatches) {
  const StepSettings settings{.batch = 2, .seq = 64, .micro_batches = 2, .dropout = 0.1F};
  const Batch rows =
      Batch::of_rows(host_tensor({2, 4, 64}, DType::kI32));  // All rows alike, and a rate of 0.
  Engine engine(compute(), noisy_weights(kSmall), settings);
  std::set<float> losses;
  for (int64_t step = 1; step <= 3; ++step) {
    engine.run(
        step, [&](int64_t) -> const Batch& { return rows; }, {.steps = 3},
        [](const StepResult&) {});
    const Tensor found = compute().backend->download(engine.state().losses);
    for (int64_t row = 0; row < 4; ++row) {
      const float* first = found.as<float>() + row * 64;
      losses.insert(std::accumulate(first, first + 64, 0.0F));
    }
  }
  EXPECT_EQ(losses.size(), 3 * 4);
}

TEST_P(Training, EachSiteHasItsOwnMask) {
  struct Sites final : Observer {
    void observe(const Op& op, std::string_view /*variant*/,
                 const std::function<void()>& run) override {
      DropoutSite site;
      if (const auto* typed = op.get_if<Dropout>()) site = typed->dropout;
      if (const auto* typed = op.get_if<Attention>()) site = typed->dropout;
      if (const auto* typed = op.get_if<AttentionBackward>()) site = typed->dropout;
      if (site) ++uses[site.mask().random.bits(0)];
      run();
    }
    std::map<uint64_t, int> uses;
  } sites;
  Compute observed = compute();
  observed.options.observer = &sites;
  train(observed, {.batch = 2, .seq = 64, .graph = false}, 1);
  EXPECT_TRUE(sites.uses.empty());
  train(observed, {.batch = 2, .seq = 64, .micro_batches = 2, .dropout = 0.1F, .graph = false}, 1);
  EXPECT_EQ(sites.uses.size(), 2 * (1 + 3 * kSmall.layers));
  for (const auto& [mask, uses] : sites.uses)
    EXPECT_EQ(uses % 2, 0) << "forward and backward pair up";
}

TEST_P(Training, AGradientThatIsNotFiniteNeverReachesTheWeights) {
  const HostWeights weights = noisy_weights(kSmall);
  weights["final_norm.bias"].as<float>()[0] = INFINITY;
  Engine engine(compute(), weights, {.batch = 2, .seq = 64});
  Loader loader(random_stream(kSmall), 2, 64, 0);
  engine.run(
      2, [&](int64_t step) { return Batch::of_rows(loader.rows(step)); }, {.peak = 1, .steps = 2},
      [](const StepResult& result) { EXPECT_FALSE(std::isfinite(result.grad_norm)); });
  EXPECT_TRUE(same_bytes(flattened(engine.snapshot().weights()), flattened(weights)));
}

TEST_P(Training, OddShapesKeepTheirPaddingAtZero) {
  for (const auto& [config, seq] : {std::pair{kOdd, 1}, {kOdd, 37}, {kOddQwen2, 37}}) {
    const Outcome outcome = train(compute(), {.batch = 3, .seq = seq, .dropout = 0.1F}, 3, config);
    EXPECT_TRUE(is_all_finite(outcome.master));
    const std::span<float> flat = elements<float>(outcome.rounded);
    for (const Parameter& parameter : ParameterTable(config).parameters)
      std::ranges::fill(flat.subspan(parameter.offset, parameter.shape.size()), 0.0F);
    EXPECT_EQ(std::ranges::count(flat, 0.0F), std::ssize(flat));
  }
}

KILN_ON_ALL_TARGETS(Training);

class Bf16Training : public TargetTest {};

TEST_P(Bf16Training, StateInBf16KeepsUpdatesThatAreFarBelowItsRounding) {
  // A weight near 1/16 has neighbours 2⁻¹¹ away, which is 49 of these steps.
  constexpr double kRate = 1e-5;
  StepSettings settings{.batch = 2, .seq = 64};
  const Outcome wide = train(compute(), settings, 20, kSmall, kRate);
  settings.optimizer_state = DType::kBF16;
  const Outcome narrow = train(compute(), settings, 20, kSmall, kRate);
  expect_same_bits(narrow, train(compute(), settings, 20, kSmall, kRate));

  // Along the exact update, the rounding errors average out. Their spread is measured here too.
  const Tensor start = flattened(noisy_weights(kSmall));
  const Tensor rounded_start = with_dtype(with_dtype(start, DType::kBF16), DType::kF32);
  double exact = 0;
  double along = 0;
  double variance = 0;
  for (int64_t i = 0; i < start.size(); ++i) {
    const double wanted = double{wide.master.as<float>()[i]} - start.as<float>()[i];
    const double found = double{narrow.master.as<float>()[i]} - rounded_start.as<float>()[i];
    exact += wanted * wanted;
    along += wanted * found;
    variance += std::pow(wanted * (found - wanted), 2);
  }
  ASSERT_LT(5 * std::sqrt(variance), exact / 4) << "the noise would hide a lost update";
  EXPECT_NEAR(along, exact, 5 * std::sqrt(variance));
}

TEST_P(Bf16Training, StateInBf16TakesEightBytesAParameterEvenWithAccumulation) {
  const StepSettings settings{.batch = 1,
                              .seq = 8,
                              .micro_batches = 2,
                              .recompute = Recompute::kBlock,
                              .optimizer_state = DType::kBF16};
  Config deep = kSmall;
  deep.layers += 50;
  const int64_t more =
      training_bytes(compute(), deep, settings) - training_bytes(compute(), kSmall, settings);
  // The norms' fp32 copies and one activation for each block come on top.
  EXPECT_NEAR(static_cast<double>(more) /
                  static_cast<double>(deep.parameter_count() - kSmall.parameter_count()),
              8, 0.25);
}

INSTANTIATE_TEST_SUITE_P(On, Bf16Training, testing::Values(kGpuBf16, kGpuBf16NoCudnn),
                         testing::PrintToStringParamName());

class Fp8AndMuon : public TargetTest {
 protected:
  static Compute in_fp8() {
    Compute on = compute();
    on.fp8 = true;
    return on;
  }
};

TEST_P(Fp8AndMuon, ReplayingAndRecomputingChangeNoBit) {
  for (const auto& [config, dropout] : {std::pair{kSmall, 0.0F},
                                        {kSmall, 0.1F},
                                        {kQwen3, 0.1F},
                                        {kGranite, 0.1F},
                                        {kOlmo3, 0.0F},
                                        {kOlmo3, 0.1F},
                                        {kQwen35, 0.0F},
                                        {kGemma4, 0.1F},
                                        {kQwen3Moe, 0.0F},
                                        {kQwen35Moe, 0.1F},
                                        {kGptOss, 0.0F},
                                        {kGemma4Moe, 0.1F}}) {
    StepSettings settings{
        .batch = 2, .seq = 64, .micro_batches = 2, .dropout = dropout, .muon = MuonSettings{}};
    const Outcome replayed = train(in_fp8(), settings, 3, config);
    settings.graph = false;
    for (const Recompute level : {Recompute::kNone, Recompute::kNorms, Recompute::kMlp,
                                  Recompute::kLinear, Recompute::kBlock}) {
      settings.recompute = level;
      expect_same_bits(replayed, train(in_fp8(), settings, 3, config));
    }
  }
}

TEST_P(Fp8AndMuon, AGradientThatIsNotFiniteReachesNeitherWeightsNorScales) {
  const HostWeights weights = noisy_weights(kSmall);
  weights["final_norm.bias"].as<float>()[0] = INFINITY;
  Engine engine(in_fp8(), weights, {.batch = 2, .seq = 64, .muon = MuonSettings{}});
  Loader loader(random_stream(kSmall), 2, 64, 0);
  engine.run(
      2, [&](int64_t step) { return Batch::of_rows(loader.rows(step)); }, {.peak = 1, .steps = 2},
      [](const StepResult& result) { EXPECT_FALSE(std::isfinite(result.grad_norm)); });
  EXPECT_TRUE(same_bytes(flattened(engine.snapshot().weights()), flattened(weights)));
  const Tensor scales = compute().backend->download(engine.state().weights.buffers.fp8.scales);
  for (const float value : elements<float>(scales)) ASSERT_TRUE(std::isfinite(value));
}

TEST_P(Fp8AndMuon, EachKernelOfAPassAgreesWithTheCpu) {
  const lab::Findings findings = lab::verify_kernels(in_fp8(), noisy_weights(kSmall), 2, 64, 0);
  int casts = 0;
  for (const lab::Finding& finding : findings) {
    EXPECT_TRUE(finding.comparison.passed) << finding.kernel;
    casts += finding.kernel == Fp8Cast::kName ? 1 : 0;
  }
  EXPECT_GT(casts, 0);
}

INSTANTIATE_TEST_SUITE_P(On, Fp8AndMuon, testing::Values(kCpu, kGpuBf16),
                         testing::PrintToStringParamName());

class Fp32Training : public TargetTest {};

TEST_P(Fp32Training, GradientWithDropoutMatchesFiniteDifferences) {
  Executor executor(*compute().backend, *compute().backend);
  // The second has no biases on its residual branches, whose masks must apply all the same.
  for (const Config& config : {kOdd, kOddQwen2}) {
    const Batch batch = upload_batch(executor, random_batch(config, 3, 37), config);
    const StepClock clock{.seed = 9};
    const auto run = [&](const HostWeights& host) {
      const Weights weights = load_weights(executor, host, DType::kF32, {.trains = all_trainable});
      const Tensor on_device = executor.allocate({3, 37}, DType::kF32);
      compute_gradients(executor, weights, batch, on_device, {{.dropout = 0.3F, .clock = &clock}});
      const Tensor losses = executor.backend().download(on_device);
      return std::pair(std::accumulate(losses.as<float>(), losses.as<float>() + 111, 0.0) / 111,
                       weights);
    };
    const HostWeights start = noisy_weights(config);
    const HostWeights gradient = lab::download_gradients(executor.backend(), run(start).second);
    // Along a tensor's own gradient, the slope is that gradient's norm.
    for (const Parameter& parameter : gradient.parameters()) {
      const std::span<float> g = elements<float>(gradient[parameter]);
      const double norm = std::sqrt(std::inner_product(g.begin(), g.end(), g.begin(), 0.0));
      constexpr double kStep = 4e-3;
      const auto loss_along = [&](double step) {
        const HostWeights moved = WeightSource(start);
        auto* w = moved[parameter].as<float>();
        for (const float slope : g) *w++ += static_cast<float>(step * slope / norm);
        return run(moved).first;
      };
      // Rounding costs the mean of 111 errors of about 6 · 2⁻²⁴, over the step. Truncation costs
      // step² over the square of a weight's size, which is 0.05.
      const double tolerance =
          4 * 6 * 0x1p-24 / std::sqrt(111) / kStep + norm * std::pow(kStep / 0.05, 2);
      EXPECT_NEAR((loss_along(kStep) - loss_along(-kStep)) / (2 * kStep), norm, tolerance)
          << parameter.name();
    }
  }
}

INSTANTIATE_TEST_SUITE_P(On, Fp32Training, testing::Values(kCpu, kGpuFp32),
                         testing::PrintToStringParamName());

using LargeBatch = GpuTest;
const Config kWideVocab{.layers = 1, .heads = 1, .channels = 64, .context = 1024, .vocab = 50257};

TEST_F(LargeBatch, LogitsPastTwoToThe31GiveTheLossOfSmallBatches) {
  constexpr int64_t kTokens = int64_t{64} * 1024;
  const Compute on = compute_for(kGpuBf16);
  Executor executor(*on.backend, *on.backend);
  const Weights weights =
      load_weights(executor, noisy_weights(kWideVocab), on.dtype, {.trains = all_trainable});
  const Tensor ids = lab::random_tokens({kTokens + 1}, kWideVocab.vocab, Random(1, Purpose::kLab));
  const TokenStream stream(ids, kWideVocab.vocab);
  const double in_small_batches = evaluate(executor, weights, stream, 4, 1024).loss;
  // Each loss carries a few bf16 roundings of its logit, and the mean of 65536 shrinks them.
  const double tolerance = 4 * 0x1p-8 / std::sqrt(kTokens);
  EXPECT_NEAR(evaluate(executor, weights, stream, 64, 1024).loss, in_small_batches, tolerance);

  const Batch batch = upload_batch(
      executor, {ids.slice(0, kTokens).reshape({64, 1024}), ids.slice(1, kTokens)}, kWideVocab);
  const Tensor on_device = executor.allocate({64, 1024}, DType::kF32);
  const auto mean_loss = [&] {
    const Tensor losses = on.backend->download(on_device);
    on.backend->fill_bytes(on_device, 0xff);
    return std::accumulate(losses.as<float>(), losses.as<float>() + kTokens, 0.0) / kTokens;
  };
  compute_gradients(executor, weights, batch, on_device);
  EXPECT_NEAR(mean_loss(), in_small_batches, tolerance);

  // The head works in chunks, so the kernels' own 64-bit indexing needs the logits whole.
  const Tensor logits = logits_of(executor, weights, hidden_states(executor, weights, batch));
  ASSERT_GT(logits.size(), int64_t{1} << 31);
  executor.run(
      CrossEntropy{logits, batch.targets, batch.loss_weights, on_device, kWideVocab.vocab});
  EXPECT_NEAR(mean_loss(), in_small_batches, tolerance);
}

TEST_F(LargeBatch, ChunksOfTheHeadAddUpToItsWholeGradient) {
  constexpr int64_t kRows = 3 * 8192 - 100;
  ASSERT_LT(head_chunk_rows(kRows, 50304), kRows / 2);
  const Compute on = compute_for(kGpuBf16);
  Executor executor(*on.backend, *on.backend);
  const Weights weights =
      load_weights(executor, noisy_weights(kWideVocab), on.dtype, {.trains = all_trainable});
  const Batch batch = upload_batch(executor, random_batch(kWideVocab, 1, kRows), kWideVocab);
  const Tensor host = host_tensor({kRows, 64});
  fill_normal(host.as<float>(), host.size(), 1, Random(0, Purpose::kLab));
  const Tensor x = executor.allocate(host.shape(), on.dtype);
  executor.upload(host, x);
  const Tensor losses = executor.allocate({kRows}, DType::kF32);
  const Tensor dx = cross_entropy_backward(executor, weights, batch, x, losses, {});

  const HeadLoss whole{.x = x,
                       .weight = weights.head.value,
                       .targets = batch.targets,
                       .loss_weights = batch.loss_weights,
                       .losses = losses,
                       .dx = executor.allocate(x.shape(), on.dtype),
                       .dweight = executor.allocate(weights.head.value.shape(), on.dtype),
                       .vocab = kWideVocab.vocab};
  Executor(*on.backend, *on.backend, {{{"head", {"unfused"}}}}).run(whole);
  for (const auto& [found, wanted] :
       {std::pair{dx, whole.dx}, {weights.head.grad, whole.dweight}}) {
    EXPECT_TRUE(lab::compare_to_scale(on.backend->download(found), on.backend->download(wanted),
                                      lab::tolerance_for(whole, "dx"))
                    .passed);
  }
}

}  // namespace
}  // namespace kiln::test
