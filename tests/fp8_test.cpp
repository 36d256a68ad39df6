// A training step in FP8, against a reference that rounds the same tensors and nothing else.

#include <cmath>

#include "lab/compare.h"
#include "lab/whole_pass.h"
#include "ops/matmul.h"
#include "support.h"
#include "train/loop/engine.h"

namespace kiln::test {
namespace {

/// A product's two factors in fp32, with their scales undone.
struct Factors {
  Tensor a, b;
};

/// Keeps the factors of each FP8 product.
class Recorder final : public Observer {
 public:
  explicit Recorder(Backend& backend) : backend_(backend) {}

  void observe(const Op& op, std::string_view /*variant*/,
               const std::function<void()>& run) override {
    Op copy = op;
    std::map<std::string_view, Tensor> named;
    for (const Operand& operand : copy.operands()) named[operand.name] = *operand.tensor;
    // A variant may run its product as an op of its own, which is still the same product.
    if (depth_ == 0 && named.contains("a_scale"))
      products.push_back(
          {unscaled(named["a"], named["a_scale"]), unscaled(named["b"], named["b_scale"])});
    ++depth_;
    run();
    --depth_;
  }

  std::vector<Factors> products;

 private:
  Tensor unscaled(const Tensor& codes, const Tensor& scale) {
    Tensor values = backend_.download(codes);
    const float factor = backend_.download(scale).as<float>()[1];
    for (float& value : elements<float>(values)) value /= factor;
    return values;
  }

  Backend& backend_;
  int depth_ = 0;
};

Tensor checked(const Tensor& quantised, const Tensor& exact, double half_ulp) {
  const double error = lab::compare_to_scale(quantised, exact, 1).rmse;
  EXPECT_LT(error, half_ulp);
  EXPECT_GT(error, half_ulp / 8) << "this factor was not in FP8";
  return quantised;
}

/// What is left is the working precision: about 20 kernels on a gradient's path, in sums of 512.
double tolerance_in(DType dtype) {
  return (dtype == DType::kBF16 ? 0x1p-8 : 0x1p-24 * std::sqrt(512)) * std::sqrt(20);
}

/// Turns a pass in fp32 on the CPU into the quantised reference. Before each of the blocks' matmuls
/// it checks that the recorded factors are its own to within FP8's rounding, and then uses those.
/// If it rounded for itself, one tie that fell the other way would soon change all later roundings.
class Quantiser final : public Observer {
 public:
  /// `products` has a pass's forward ones, and then a weight's and an input's gradient for each.
  explicit Quantiser(std::span<const Factors> products)
      : forward_(products.first(products.size() / 3)),
        backward_(products.subspan(forward_.size())) {}

  void enter_layer(int64_t layer) override { in_block_ = layer >= 0; }

  void observe(const Op& op, std::string_view /*variant*/,
               const std::function<void()>& run) override {
    const auto* matmul = op.get_if<Matmul>();
    const auto* weight_grad = op.get_if<MatmulWeightGrad>();
    const auto* input_grad = op.get_if<MatmulInputGrad>();
    if (in_block_ && matmul != nullptr) {
      const Factors& own = forward_[forward_done_++];
      cpu_.run(Matmul{checked(own.a, matmul->x, 0x1p-4), checked(own.b, matmul->weight, 0x1p-4),
                      matmul->bias, matmul->y});
    } else if (in_block_ && weight_grad != nullptr) {
      // FP8 forms this from transposed copies, which the reference has no need to trust.
      cpu_.run(MatmulWeightGrad{checked(dy(), weight_grad->dy, 0x1p-3), undone().a,
                                weight_grad->dweight});
      ++backward_done_;
    } else if (in_block_ && input_grad != nullptr) {
      cpu_.run(MatmulInputGrad{dy(), undone().b, input_grad->dx});
      ++backward_done_;
    } else {
      run();
    }
  }

 private:
  [[nodiscard]] const Tensor& dy() const { return backward_[backward_done_ / 2 * 2 + 1].a; }
  /// The forward product that the backward pass has come to. Its two gradients come in either
  /// order.
  [[nodiscard]] const Factors& undone() const {
    return forward_[forward_.size() - 1 - backward_done_ / 2];
  }

  std::span<const Factors> forward_, backward_;
  Executor cpu_{*compute_for(kCpu).backend, *compute_for(kCpu).backend};
  std::size_t forward_done_ = 0, backward_done_ = 0;
  bool in_block_ = false;
};

class Fp8 : public TargetTest {};

TEST_P(Fp8, EachGradientOfTheFirstStepIsThatOfTheQuantisedReference) {
  for (const auto& [config, seq] : {std::pair{kSmall, 64},
                                    {kOdd, 37},
                                    {kQwen3, 64},
                                    {kGranite, 64},
                                    {kOlmo3, 64},
                                    {kPhi3, 64},
                                    {kQwen35, 64}}) {
    // GPT-2 has channels that are hundreds of times the rest. These are beyond E4M3 unless scaled.
    const HostWeights weights = noisy_weights(config);
    for (const Parameter& parameter : weights.parameters()) {
      for (float& value : elements<float>(weights[parameter])) {
        if (parameter.module == "norm2") value *= 1024;
        if (parameter.module == "up" && !parameter.is_bias()) value /= 1024;
      }
    }
    const Batch batch = random_batch(config, 3, seq);
    Compute on = compute();
    Recorder recorder(*on.backend);
    on.fp8 = true;
    on.options.observer = &recorder;
    Engine engine(on, weights, {.batch = 3, .seq = seq, .graph = false});
    engine.run(
        1, [&](int64_t) -> const Batch& { return batch; }, {.steps = 1}, [](const StepResult&) {});
    const HostWeights found = lab::download_gradients(*on.backend, engine.state().weights);

    // Finding the scales came first, so the step's own pass is the last.
    Quantiser quantiser(std::span(recorder.products).last(config.layers * 4 * 3));
    Backend& cpu = *compute_for(kCpu).backend;
    Executor executor(cpu, cpu, {.observer = &quantiser});
    const Weights reference =
        load_weights(executor, weights, DType::kF32, {.trains = all_trainable});
    compute_gradients(executor, reference, upload_batch(executor, batch, config),
                      host_tensor({3, seq}));
    const HostWeights wanted = lab::download_gradients(cpu, reference);

    for (const Parameter& parameter : found.parameters()) {
      EXPECT_LT(lab::compare_to_scale(found[parameter], wanted[parameter], 1).rmse,
                tolerance_in(on.dtype))
          << parameter.name();
    }
  }
}

/// As Quantiser, for a LoRA model. Its base has only a forward product and an input's gradient.
class BaseQuantiser final : public Observer {
 public:
  explicit BaseQuantiser(std::span<const Factors> products) : products_(products) {}

  void observe(const Op& op, std::string_view /*variant*/,
               const std::function<void()>& run) override {
    // The base's matmuls are those that add to an adapter's term.
    const auto* matmul = op.get_if<Matmul>();
    const auto* input_grad = op.get_if<MatmulInputGrad>();
    if (matmul != nullptr && matmul->accumulate) {
      const Factors& own = products_[done++];
      cpu_.run(Matmul{checked(own.a, matmul->x, 0x1p-4), checked(own.b, matmul->weight, 0x1p-4),
                      matmul->bias, matmul->y, true});
    } else if (input_grad != nullptr && input_grad->accumulate) {
      const Factors& own = products_[done++];
      cpu_.run(MatmulInputGrad{checked(own.a, input_grad->dy, 0x1p-3),
                               checked(transposed(own.b), input_grad->weight, 0x1p-4),
                               input_grad->dx, true});
    } else {
      run();
    }
  }

  std::size_t done = 0;

 private:
  std::span<const Factors> products_;
  Executor cpu_{*compute_for(kCpu).backend, *compute_for(kCpu).backend};
};

TEST_P(Fp8, AnAdaptersGradientsAreThoseOfTheQuantisedReference) {
  Config config = kQwen3;
  config.lora = {.rank = 16, .alpha = 32};
  const HostWeights weights = noisy_weights(config);
  const Batch batch = random_batch(config, 3, 64);
  Compute on = compute();
  Recorder recorder(*on.backend);
  on.fp8 = true;
  on.options.observer = &recorder;
  Engine engine(on, weights, {.batch = 3, .seq = 64, .graph = false});
  engine.run(
      1, [&](int64_t) -> const Batch& { return batch; }, {.steps = 1}, [](const StepResult&) {});

  // Each matrix multiplies in both passes, but the first of all needs no gradient for its input.
  const int64_t products = config.layers * 4 * 2 - 1;
  BaseQuantiser quantiser(std::span(recorder.products).last(products));
  Backend& cpu = *compute_for(kCpu).backend;
  Executor executor(cpu, cpu, {.observer = &quantiser});
  const Weights reference = load_weights(executor, weights, DType::kF32, {.trains = all_trainable});
  compute_gradients(executor, reference, upload_batch(executor, batch, config),
                    host_tensor({3, 64}));
  ASSERT_EQ(quantiser.done, products);
  for (const Parameter& parameter : reference.table.parameters) {
    if (!parameter.trainable) continue;
    const Tensor found = on.backend->download(engine.state().weights[parameter].grad);
    EXPECT_LT(lab::compare_to_scale(found, reference[parameter].grad, 1).rmse,
              tolerance_in(on.dtype))
        << parameter.name();
  }
}

/// Steps in FP8 that barely move the weights, all on one batch. A rank of 0 trains all weights.
class Fp8Run {
 public:
  Fp8Run(Compute on, Observer* observer, int64_t rank = 16)
      : weights(noisy_weights(adapted(rank))),
        engine(with(std::move(on), observer), weights, {.batch = 1, .seq = 16, .graph = false}) {}

  /// Returns the last step's gradient norm.
  float run_to(int64_t steps) {
    float norm = 0;
    engine.run(
        steps, [&](int64_t) -> const Batch& { return batch_; }, {.peak = 1e-6, .steps = 100},
        [&](const StepResult& result) { norm = result.grad_norm; });
    return norm;
  }

  HostWeights weights;
  Engine engine;

 private:
  static Config adapted(int64_t rank) {
    Config config = kQwen3;
    if (rank > 0) config.lora = {.rank = rank, .alpha = 32};
    return config;
  }
  static Compute with(Compute on, Observer* observer) {
    on.fp8 = true;
    on.options.observer = observer;
    return on;
  }

  Batch batch_ = random_batch(kQwen3, 1, 16);
};

TEST_P(Fp8, TheRoundingErrorsOfWeightsAverageOutOverSteps) {
  constexpr int kSteps = 64;
  for (const int64_t rank : {0, 16}) {
    Recorder recorder(*compute().backend);
    Fp8Run run(compute(), &recorder, rank);
    const Tensor exact = compute().backend->download(
        run.engine.state().weights.blocks[0].attention.qkv.matrix.weight.value);
    const Tensor mean = host_tensor(exact.shape());
    double of_one_step = 0;
    run.run_to(1);  // This step also finds the scales.
    for (int step = 0; step < kSteps; ++step) {
      recorder.products.clear();
      run.run_to(step + 2);
      const Tensor& cast = recorder.products.front().b;
      of_one_step = lab::compare_to_scale(cast, exact, 1).rmse;
      for (int64_t i = 0; i < mean.size(); ++i) mean.as<float>()[i] += cast.as<float>()[i] / kSteps;
    }
    // Independent errors would fall 8 times, and those of a fixed scale not at all.
    EXPECT_LT(lab::compare_to_scale(mean, exact, 1).rmse, of_one_step / 4) << rank;
  }
}

// Release 2 stored the peaks of a rounded base, which may lie beyond the next power of two.
TEST_P(Fp8, AKeptCastDoesNotDependOnTheStoredPeakOfItsMatrix) {
  const auto norm_after = [](float excess) {
    Fp8Run first(compute(), nullptr);
    first.run_to(1);
    Snapshot snapshot = first.engine.snapshot();
    for (std::size_t i = Fp8State::kWeight; i < snapshot.amax_history.size(); i += Fp8State::kSites)
      snapshot.amax_history[i] *= excess;
    Fp8Run resumed(compute(), nullptr);
    resumed.engine.restore(snapshot);
    return resumed.run_to(20);
  };
  EXPECT_EQ(norm_after(1), norm_after(2));
}

// Most scales start from a peak of 0 here, and the tensors then grow many times in a step.
TEST_P(Fp8, WeightsThatStartAtZeroLearnAsFastAsWithoutIt) {
  const Batch batch = random_batch(kQwen3, 2, 64);
  const auto losses_with = [&](bool fp8) {
    Compute on = compute();
    on.fp8 = fp8;
    Engine engine(on, zero_initialised(kQwen3, 0), {.batch = 2, .seq = 64, .muon = MuonSettings()});
    std::vector<double> losses;
    engine.run(
        12, [&](int64_t) -> const Batch& { return batch; },
        {.decay = Decay::kConstant, .peak = 2e-3},
        [&](const StepResult& result) { losses.push_back(result.loss); });
    const HostWeights gradients = lab::download_gradients(*on.backend, engine.state().weights);
    for (const Parameter& parameter : gradients.parameters())
      EXPECT_GT(lab::rms_of(gradients[parameter]), 0) << parameter.name();
    return losses;
  };
  const std::vector<double> plain = losses_with(false);
  const std::vector<double> narrow = losses_with(true);
  // The scales follow their tensors a step late, so that is the most that FP8 may fall behind.
  EXPECT_LT(narrow.back(), plain[plain.size() - 2]);
}

INSTANTIATE_TEST_SUITE_P(On, Fp8, testing::Values(kCpu, kGpuBf16),
                         testing::PrintToStringParamName());

}  // namespace

}  // namespace kiln::test
