#include "train/engine.h"

#include <cmath>
#include <numeric>

#include "infer/evaluate.h"
#include "lab/verify.h"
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
      steps, [&](int64_t step) { return loader.rows(step); }, {.peak = rate, .steps = steps},
      [&](const StepResult& result) {
        outcome.losses.push_back(result.loss);
        outcome.norms.push_back(result.grad_norm);
      });
  outcome.master = engine.snapshot().part(Snapshot::Part::kMaster).flat;
  outcome.rounded = compute.backend->download(engine.state().weights.flat);
  outcome.grads = compute.backend->download(engine.state().grads.flat);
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
  for (const float dropout : {0.1F, 0.0F}) {
    StepSettings settings{.batch = 2, .seq = 64, .micro_batches = 3, .dropout = dropout};
    const Outcome replayed = train(compute(), settings, 50);
    settings.graph = false;
    expect_same_bits(replayed, train(compute(), settings, 50));
  }
}

TEST_P(Training, RecomputingAndTheSideLaneChangeNoBit) {
  for (const float dropout : {0.0F, 0.1F}) {
    StepSettings settings{.batch = 2, .seq = 64, .micro_batches = 3, .dropout = dropout};
    const Outcome plain = train(compute(), settings, 2);
    Compute one_stream = compute();
    one_stream.options.side_stream = false;
    expect_same_bits(plain, train(one_stream, settings, 2));
    for (const Recompute level : {Recompute::kNorms, Recompute::kMlp, Recompute::kBlock}) {
      settings.recompute = level;
      expect_same_bits(plain, train(compute(), settings, 2));
    }
  }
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
  const Tensor rows = host_tensor({2, 4, 64}, DType::kI32);  // All rows alike, and a rate of 0.
  Engine engine(compute(), noisy_weights(kSmall), settings);
  std::set<float> losses;
  for (int64_t step = 1; step <= 3; ++step) {
    engine.run(
        step, [&](int64_t) -> const Tensor& { return rows; }, {.steps = 3},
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
      std::visit(
          [&](const auto& typed) {
            if constexpr (requires { typed.dropout; }) {
              if (typed.dropout) ++uses[typed.dropout.mask().random.bits(0)];
            }
          },
          op);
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
  const Weights weights = noisy_weights(kSmall);
  weights.lnf.bias.as<float>()[0] = INFINITY;
  Engine engine(compute(), weights, {.batch = 2, .seq = 64});
  Loader loader(random_stream(kSmall), 2, 64, 0);
  engine.run(
      2, [&](int64_t step) { return loader.rows(step); }, {.peak = 1, .steps = 2},
      [](const StepResult& result) { EXPECT_FALSE(std::isfinite(result.grad_norm)); });
  EXPECT_TRUE(same_bytes(engine.snapshot().part(Snapshot::Part::kMaster).flat, weights.flat));
}

TEST_P(Training, OddShapesKeepTheirPaddingAtZero) {
  for (const int64_t seq : {1, 37}) {
    const Outcome outcome = train(compute(), {.batch = 3, .seq = seq, .dropout = 0.1F}, 3, kOdd);
    const Weights weights(kOdd, outcome.master);
    for (const Parameter& parameter : weights.parameters) {
      EXPECT_TRUE(std::isfinite(parameter.tensor.as<float>()[0]));
      std::fill_n(parameter.tensor.as<float>(), parameter.tensor.size(), 0.0F);
    }
    EXPECT_THAT(std::vector<float>(elements<float>(weights.flat).begin(),
                                   elements<float>(weights.flat).end()),
                testing::Each(0.0F));
  }
}

KILN_ON_ALL_TARGETS(Training);

class Fp8AndMuon : public TargetTest {
 protected:
  static Compute in_fp8() {
    Compute on = compute();
    on.fp8 = true;
    return on;
  }
};

TEST_P(Fp8AndMuon, ReplayingAndRecomputingChangeNoBit) {
  for (const float dropout : {0.0F, 0.1F}) {
    StepSettings settings{
        .batch = 2, .seq = 64, .micro_batches = 2, .dropout = dropout, .muon = MuonSettings{}};
    const Outcome replayed = train(in_fp8(), settings, 3);
    settings.graph = false;
    for (const Recompute level :
         {Recompute::kNone, Recompute::kNorms, Recompute::kMlp, Recompute::kBlock}) {
      settings.recompute = level;
      expect_same_bits(replayed, train(in_fp8(), settings, 3));
    }
  }
}

TEST_P(Fp8AndMuon, TheFirstGradientIsRightWhateverTheModelsScale) {
  for (const auto& [config, seq] : {std::pair{kSmall, 64}, {kOdd, 37}}) {
    // GPT-2 has channels that are hundreds of times the rest. These are beyond E4M3 unless scaled.
    const Weights weights = noisy_weights(config);
    for (const Block& block : weights.blocks) {
      for (float& value : elements<float>(block.ln2.weight)) value *= 1024;
      for (float& value : elements<float>(block.up.weight)) value /= 1024;
    }
    const auto gradient = [&, seq = seq](const Compute& on) {
      Loader loader(random_stream(weights.config), 3, seq, 0);
      Engine engine(on, weights, {.batch = 3, .seq = seq});
      engine.run(
          1, [&](int64_t step) { return loader.rows(step); }, {.steps = 1},
          [](const StepResult&) {});
      return Weights(weights.config, on.backend->download(engine.state().grads.flat));
    };
    const Weights found = gradient(in_fp8());
    const Weights wanted = gradient(compute());
    // A rounding errs by 2⁻⁴/√3 in E4M3 and twice that in E5M2, at most. Each of a block's four
    // matmuls has two of the first kind forward, and one of each backward.
    const double tolerance = 0x1p-4 * std::sqrt(config.layers * 4 * (3 + 4) / 3);
    for (std::size_t i = 0; i < found.parameters.size(); ++i) {
      if (!found.parameters[i].is_linear_weight()) continue;
      const double error =
          lab::compare_to_scale(found.parameters[i].tensor, wanted.parameters[i].tensor, 1).rmse;
      EXPECT_LT(error, tolerance) << found.parameters[i].name;
      EXPECT_GT(error, 0x1p-7) << found.parameters[i].name << " was not computed in FP8";
    }
  }
}

TEST_P(Fp8AndMuon, AGradientThatIsNotFiniteReachesNeitherWeightsNorScales) {
  const Weights weights = noisy_weights(kSmall);
  weights.lnf.bias.as<float>()[0] = INFINITY;
  Engine engine(in_fp8(), weights, {.batch = 2, .seq = 64, .muon = MuonSettings{}});
  Loader loader(random_stream(kSmall), 2, 64, 0);
  engine.run(
      2, [&](int64_t step) { return loader.rows(step); }, {.peak = 1, .steps = 2},
      [](const StepResult& result) { EXPECT_FALSE(std::isfinite(result.grad_norm)); });
  EXPECT_TRUE(same_bytes(engine.snapshot().part(Snapshot::Part::kMaster).flat, weights.flat));
  const Tensor scales = compute().backend->download(engine.state().fp8.scales);
  for (const float value : elements<float>(scales)) ASSERT_TRUE(std::isfinite(value));
}

TEST_P(Fp8AndMuon, EachKernelOfAPassAgreesWithTheCpu) {
  const lab::Findings findings = lab::verify_against_cpu(in_fp8(), noisy_weights(kSmall), 2, 64, 0);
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
  const Compute on = compute();
  Ops op(*on.backend, *on.backend);
  const Weights host = noisy_weights(kOdd);
  const Weights grads = upload_weights(op, host_weights(kOdd), DType::kF32);
  const Batch batch = allocate_batch(op, 3, 37);
  on.backend->upload(lab::random_tokens({3, 37}, kOdd.vocab, Random(1, Purpose::kLab)),
                     batch.tokens);
  on.backend->upload(lab::random_tokens({3, 37}, kOdd.vocab, Random(2, Purpose::kLab)),
                     batch.targets);
  const StepClock clock{.seed = 9};
  const auto loss_at = [&](const Weights& weights) {
    compute_gradients(op, upload_weights(op, weights, DType::kF32), grads, batch,
                      {{.dropout = 0.3F, .clock = &clock}});
    const Tensor losses = on.backend->download(batch.losses);
    return std::accumulate(losses.as<float>(), losses.as<float>() + losses.size(), 0.0);
  };
  loss_at(host);
  const Weights gradient(kOdd, on.backend->download(grads.flat));
  // Along a tensor's own gradient, the slope is that gradient's norm.
  for (std::size_t i = 0; i < host.parameters.size(); ++i) {
    const std::span<float> g = elements<float>(gradient.parameters[i].tensor);
    const double norm = std::sqrt(std::inner_product(g.begin(), g.end(), g.begin(), 0.0));
    constexpr double kStep = 4e-3;
    const auto loss_along = [&](double step) {
      const Weights moved = noisy_weights(kOdd);
      auto* w = moved.parameters[i].tensor.as<float>();
      for (const float slope : g) *w++ += static_cast<float>(step * slope / norm);
      return loss_at(moved);
    };
    // Rounding: √111 losses of about 6 · 2⁻²⁴ over the step. Truncation: step² / (a weight's
    // 0.05)².
    const double tolerance =
        4 * std::sqrt(111) * 6 * 0x1p-24 / kStep + norm * std::pow(kStep / 0.05, 2);
    EXPECT_NEAR((loss_along(kStep) - loss_along(-kStep)) / (2 * kStep), norm, tolerance)
        << host.parameters[i].name;
  }
}

INSTANTIATE_TEST_SUITE_P(On, Fp32Training, testing::Values(kCpu, kGpuFp32),
                         testing::PrintToStringParamName());

using LargeBatch = GpuTest;

TEST_F(LargeBatch, LogitsPastTwoToThe31GiveTheLossOfSmallBatches) {
  constexpr Config kWideVocab{
      .layers = 1, .heads = 1, .channels = 64, .context = 1024, .vocab = 50257};
  constexpr int64_t kTokens = int64_t{64} * 1024;
  const Compute on = compute_for(kGpuBf16);
  Ops op(*on.backend, *on.backend);
  const Weights weights = upload_weights(op, noisy_weights(kWideVocab), on.dtype);
  const Tensor ids = lab::random_tokens({kTokens + 1}, kWideVocab.vocab, Random(1, Purpose::kLab));
  const TokenStream stream(ids, kWideVocab.vocab);
  const double in_small_batches = evaluate(op, weights, stream, 4, 1024).loss;
  // Each loss carries a few bf16 roundings of its logit, and the mean of 65536 shrinks them.
  const double tolerance = 4 * 0x1p-8 / std::sqrt(kTokens);
  EXPECT_NEAR(evaluate(op, weights, stream, 64, 1024).loss, in_small_batches, tolerance);

  const Batch batch = allocate_batch(op, 64, 1024);
  on.backend->upload(ids.slice(0, kTokens), batch.tokens);
  on.backend->upload(ids.slice(1, kTokens), batch.targets);
  const auto mean_loss = [&] {
    const Tensor losses = on.backend->download(batch.losses);
    on.backend->fill_bytes(batch.losses, 0xff);
    return std::accumulate(losses.as<float>(), losses.as<float>() + kTokens, 0.0) / kTokens;
  };
  compute_gradients(op, weights, allocate_flat(op, kWideVocab, on.dtype), batch, {});
  EXPECT_NEAR(mean_loss(), in_small_batches, tolerance);

  // The head works in chunks, so the kernels' own 64-bit indexing needs the logits whole.
  const Tensor logits = logits_of(op, weights, hidden_states(op, weights, batch.tokens));
  ASSERT_GT(logits.size(), int64_t{1} << 31);
  op.run(CrossEntropy{logits, batch.targets, batch.losses, kWideVocab.vocab, 1});
  EXPECT_NEAR(mean_loss(), in_small_batches, tolerance);
}

TEST_F(LargeBatch, ChunksOfTheHeadAddUpToItsWholeGradient) {
  constexpr int64_t kRows = 3 * 8192 - 100;
  const Compute on = compute_for(kGpuBf16);
  Ops op(*on.backend, *on.backend);
  const auto random = [&](const Shape& shape, float deviation) {
    const Tensor host = host_tensor(shape);
    fill_normal(host.as<float>(), host.size(), deviation, Random(shape[0], Purpose::kLab));
    Tensor tensor = op.allocate(shape, on.dtype);
    on.backend->upload(host, tensor);
    return tensor;
  };
  const Tensor x = random({kRows, 64}, 1);
  const Tensor wte = random({50304, 64}, 0.125F);
  const Batch batch = allocate_batch(op, 1, kRows);
  on.backend->upload(lab::random_tokens({kRows}, 50257, Random(1, Purpose::kLab)), batch.targets);
  ASSERT_LT(head_chunk_rows(kRows, 50304), kRows / 2);
  const Tensor dwte = op.allocate(wte.shape(), on.dtype);
  const Tensor dx = op.head_loss_backward(x, {wte, 50257}, batch.targets, batch.losses, 1, dwte);

  const HeadLoss whole{x,
                       wte,
                       batch.targets,
                       batch.losses,
                       op.allocate(x.shape(), on.dtype),
                       op.allocate(wte.shape(), on.dtype),
                       50257,
                       1};
  Executor(*on.backend, *on.backend, {{{"head", {"unfused"}}}}).run(whole);
  for (const auto& [found, wanted] : {std::pair{dx, whole.dx}, {dwte, whole.dwte}}) {
    EXPECT_TRUE(lab::compare_to_scale(on.backend->download(found), on.backend->download(wanted),
                                      lab::tolerance_for(whole, "dx"))
                    .passed);
  }
}

}  // namespace
}  // namespace kiln::test
