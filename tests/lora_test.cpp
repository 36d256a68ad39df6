// Adapters and quantised bases, against the plain models that they stand for.

#include <cmath>

#include "lab/compare.h"
#include "lab/whole_pass.h"
#include "ops/dequantize.h"
#include "support.h"
#include "train/loop/engine.h"

namespace kiln::test {
namespace {

Config with_lora(Config config, LoraConfig lora = {}) {
  lora.rank = 8;
  lora.alpha = 12;
  config.lora = lora;
  return config;
}

class Lora : public TargetTest {
 protected:
  struct Outcome {
    double loss = 0;
    std::map<std::string, Tensor> grads{};
  };

  /// One step with a rate of 0.
  static Outcome step_of(const WeightSource& weights, StepSettings settings = {},
                         const Compute& on = compute()) {
    settings.batch = 2;
    settings.seq = 32;
    Engine engine(on, weights, settings);
    Outcome outcome;
    engine.run(
        1, [&](int64_t) { return random_batch(weights.config, settings.rows(), 32); },
        {.decay = Decay::kConstant}, [&](const StepResult& result) { outcome.loss = result.loss; });
    const Weights& trained = engine.state().weights;
    for (const Parameter& parameter : trained.table.parameters) {
      if (parameter.trainable)
        outcome.grads[parameter.name()] = on.backend->download(trained[parameter].grad);
    }
    return outcome;
  }

  static double error_of(const Tensor& found, const Tensor& wanted) {
    return lab::compare_to_scale(found, wanted, 1).rmse;
  }
};

/// With dW of the merged matrix, dA = scale · Bᵀ · dW and dB = scale · dW · Aᵀ.
Tensor by_chain_rule(const HostWeights& weights, const Parameter& adapter, const Tensor& dmerged) {
  const std::string module = module_name(adapter.layer, adapter.part);
  const auto* a = weights[module + ".lora_A.weight"].as<float>();
  const auto* b = weights[module + ".lora_B.weight"].as<float>();
  const auto* dw = dmerged.as<float>();
  const int64_t rank = weights.config().lora.rank;
  const int64_t cols = dmerged.cols();
  const bool is_a = adapter.role == Role::kLoraA;
  std::vector<double> sums(adapter.shape.size());
  for (int64_t i = 0; i < dmerged.size(); ++i) {
    for (int64_t r = 0; r < rank; ++r) {
      const int64_t in_a = r * cols + i % cols;
      const int64_t in_b = i / cols * rank + r;
      sums[is_a ? in_a : in_b] += double{dw[i]} * (is_a ? b[in_b] : a[in_a]);
    }
  }
  Tensor grad = host_tensor(adapter.shape);
  std::ranges::transform(sums, grad.as<float>(), [&](double sum) {
    return static_cast<float>(sum * weights.config().lora.scale());
  });
  return grad;
}

TEST_P(Lora, GivesTheMergedModelsLossAndItsGradientsByTheChainRule) {
  for (const auto& [config, adapted] :
       {std::pair{with_lora(kOdd), 4},
        {with_lora(kQwen3, {.targets = lora_bit("q") | lora_bit("v") | lora_bit("up")}), 3},
        {with_lora(kGranite), 7},
        {with_lora(kOlmo3), 7},
        {with_lora(kPhi3), 4},
        {with_lora(kGemma3), 7}}) {
    const HostWeights weights = noisy_weights(config);
    const StepSettings settings{.micro_batches = 2};
    const Outcome found = step_of(weights, settings);
    const Outcome exact = step_of(merged(weights), settings, compute_for(kCpu));
    const Outcome full = step_of(merged(weights), settings);
    // In fp32, two ways that each round about 20 times, in sums of up to 512. In bf16, the merged
    // model's own error, with room for the adapters' further roundings.
    const double roundoff = 0x1p-24 * std::sqrt(512 * 2 * 20);
    EXPECT_NEAR(found.loss, exact.loss, compute().dtype == DType::kF32 ? roundoff : 0x1p-8);
    int checked = 0;
    for (const Parameter& parameter : weights.parameters()) {
      EXPECT_EQ(found.grads.contains(parameter.name()), parameter.is_adapter());
      if (!parameter.is_adapter()) continue;
      const std::string matrix = module_name(parameter.layer, parameter.part) + ".weight";
      const Tensor wanted = by_chain_rule(weights, parameter, exact.grads.at(matrix));
      const double own_error =
          error_of(by_chain_rule(weights, parameter, full.grads.at(matrix)), wanted);
      EXPECT_LT(error_of(found.grads.at(parameter.name()), wanted),
                std::max(roundoff, 2 * own_error))
          << parameter.name();
      ++checked;
    }
    EXPECT_EQ(checked, config.layers * 2 * adapted);
  }
}

TEST_P(Lora, RecomputingChangesNoBitOfTheExpertsAdapters) {
  Compute on = compute();
  const DeviceInfo& device = on.backend->info();
  for (const bool fp8 : {false, !device.is_gpu || (device.has_fp8 && on.dtype == DType::kBF16)}) {
    on.fp8 = fp8;
    const HostWeights weights = noisy_weights(with_lora(kQwen35Moe));
    const Outcome kept = step_of(weights, {}, on);
    for (const auto& [name, grad] : step_of(weights, {.recompute = Recompute::kBlock}, on).grads)
      EXPECT_TRUE(same_bytes(grad, kept.grads.at(name)) && is_all_finite(grad)) << name;
  }
}

TEST_P(Lora, RecomputingChangesNoBitEvenWithDropout) {
  const HostWeights weights = noisy_weights(with_lora(kQwen3, {.dropout = 0.25F}));
  const Outcome kept = step_of(weights);
  EXPECT_NE(kept.loss, step_of(noisy_weights(with_lora(kQwen3))).loss);
  for (const Recompute level :
       {Recompute::kNorms, Recompute::kMlp, Recompute::kLinear, Recompute::kBlock}) {
    for (const auto& [name, grad] : step_of(weights, {.recompute = level}).grads)
      EXPECT_TRUE(same_bytes(grad, kept.grads.at(name))) << name;
  }
}

TEST_P(Lora, InFp8TheBaseTakesItsInputWithoutTheAdaptersDropout) {
  if (!can_train_in_fp8()) GTEST_SKIP() << "this GPU has no FP8";
  const Compute on = compute_in_fp8();
  const auto loss_with = [&](float dropout) {
    const HostWeights weights = noisy_weights(with_lora(kQwen3, {.dropout = dropout}));
    for (const Parameter& parameter : weights.parameters()) {
      if (parameter.role == Role::kLoraB) std::ranges::fill(elements<float>(weights[parameter]), 0);
    }
    return step_of(weights, {}, on).loss;
  };
  EXPECT_EQ(loss_with(0.25F), loss_with(0));
}

/// Rounds each weight to the nearest of NF4's levels times its block's largest magnitude.
void round_to_nf4(const Tensor& matrix) {
  for (int64_t first = 0; first < matrix.size(); first += 64) {
    const std::span<float> block = elements<float>(matrix).subspan(first, 64);
    const float scale =
        std::abs(std::ranges::max(block, {}, [](float value) { return std::abs(value); }));
    for (float& value : block)
      value = scale * std::ranges::min(kNf4Levels, {}, [&](float level) {
                return std::abs(level - value / scale);
              });
  }
}

TEST_P(Lora, InNf4IsTheModelWithEachWeightAtItsNearestLevel) {
  for (const Config& config : {kQwen3, kQwen35, kGemma4, kGptOss}) {
    const HostWeights rounded = noisy_weights(with_lora(config));
    for (const Parameter& parameter : rounded.parameters())
      convert_on_host(with_dtype(rounded[parameter], DType::kBF16), rounded[parameter]);
    WeightSource quantized = HostWeights(WeightSource(rounded));
    quantized.config.lora.quantization = Quantization::kNf4;
    for (const Parameter& parameter : rounded.parameters()) {
      if (parameter.is_block_matrix()) round_to_nf4(rounded[parameter]);
    }
    const Outcome wanted = step_of(rounded);
    const Outcome found = step_of(quantized);
    EXPECT_EQ(found.loss, wanted.loss);
    for (const auto& [name, grad] : found.grads)
      EXPECT_TRUE(same_bytes(grad, wanted.grads.at(name))) << name;
  }
}

TEST_P(Lora, InNf4TheLayersEmbeddingsTakeNoMemoryOnTheDevice) {
  const auto bytes_at = [](Quantization format, int64_t vocab) {
    Config config = with_lora(kGemma4, {.quantization = format});
    config.vocab = vocab;
    return training_bytes(compute(), config, {});
  };
  const auto growth = [&](Quantization format) {
    return bytes_at(format, 1 << 17) - bytes_at(format, 1 << 16);
  };
  const int64_t row_bytes = kGemma4.layers * kGemma4.layer_input_size * size_of(compute().dtype);
  EXPECT_NEAR(static_cast<double>(growth(Quantization::kNone) - growth(Quantization::kNf4)) /
                  static_cast<double>(row_bytes << 16),
              1, 0.05);
}

TEST_P(Lora, AFrozenWeightTakesOnlyTheBitsOfItsFormat) {
  const auto bits_of = [](Quantization format, bool fp8) {
    Compute on = compute();
    on.fp8 = fp8;
    const auto bytes_at = [&](int64_t mlp) {
      Config config = with_lora(kQwen3, {.targets = lora_bit("q"), .quantization = format});
      config.layers = 256;
      config.mlp = mlp;
      return training_bytes(on, config, {.recompute = Recompute::kBlock});
    };
    return 8.0 * static_cast<double>(bytes_at(8192) - bytes_at(4096)) /
           static_cast<double>(kQwen3.channels * 256 * 3 * 4096);
  };
  // One of the 256 layers at a time is widened, cast and, on the CPU, widened again: 72 bits.
  const auto wide = static_cast<double>(8 * size_of(compute().dtype));
  EXPECT_NEAR(bits_of(Quantization::kNone, false), wide, 72.0 / 256);
  EXPECT_NEAR(bits_of(Quantization::kNf4, false), 4 + wide / 64, 72.0 / 256);
  EXPECT_NEAR(bits_of(Quantization::kNone, true), wide, 72.0 / 256);
}

KILN_ON_ALL_TARGETS(Lora);

}  // namespace

}  // namespace kiln::test
