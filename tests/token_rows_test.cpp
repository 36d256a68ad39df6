// LoRA's token rows, against a run that trains the whole embedding and head.

#include <cmath>

#include "lab/compare.h"
#include "support.h"
#include "train/loop/engine.h"

namespace kiln::test {
namespace {

Config with_token_rows(Config config, const std::vector<int32_t>& tokens) {
  config.lora = {.rank = 8, .alpha = 12};
  for (const int32_t token : tokens) config.lora.token_rows.add(token);
  return config;
}

using TokenRowsTest = TargetTest;

/// The gradients of the embedding and the head, or of their rows, after a step with a rate of 0.
std::map<std::string, Tensor> table_gradients(const Compute& compute, const WeightSource& weights,
                                              const Batch& batch) {
  Engine engine(compute, weights, {.batch = 2, .seq = 32, .micro_batches = 2});
  engine.run(1, [&](int64_t) { return batch; }, {.decay = Decay::kConstant}, [](const auto&) {});
  const Weights& trained = engine.state().weights;
  std::map<std::string, Tensor> grads;
  for (const Parameter& parameter : trained.table.parameters) {
    if (parameter.trainable && !parameter.is_adapter())
      grads[parameter.part] = compute.backend->download(trained[parameter].grad);
  }
  return grads;
}

Tensor rows_at(const Tensor& table, const std::vector<int32_t>& tokens) {
  Tensor rows = host_tensor({std::ssize(tokens), table.cols()});
  for (int64_t i = 0; i < rows.rows(); ++i)
    convert_on_host(table.slice(tokens[i], 1), rows.slice(i, 1));
  return rows;
}

TEST_P(TokenRowsTest, GetTheGradientsThatTheyHaveInTheWholeTables) {
  const Batch batch = random_batch(kQwen3, 4, 32);
  // One token is an input and one is a target, and they lie in different micro-batches.
  const std::vector tokens{batch.tokens.as<int32_t>()[3], batch.targets.as<int32_t>()[100]};
  ASSERT_NE(tokens[0], tokens[1]);
  for (const bool tied : {true, false}) {
    for (const Quantization format : {Quantization::kNone, Quantization::kNf4}) {
      Config config = with_token_rows(kQwen3, tokens);
      config.tied = tied;
      config.lora.quantization = format;
      const WeightSource with_rows = with_token_rows_from_tables(noisy_weights(config));
      WeightSource whole = with_rows;
      whole.config.lora.token_rows = {};
      whole.config.lora.trains_embeddings = true;
      const auto found = table_gradients(compute(), with_rows, batch);
      const auto full = table_gradients(compute(), whole, batch);
      const auto exact = table_gradients(compute_for(kCpu), whole, batch);
      ASSERT_EQ(found.size(), tied ? 1 : 2);
      for (const auto& [table, grad] : found) {
        const Tensor wanted = rows_at(exact.at(table), tokens);
        const double own_error =
            lab::compare_to_scale(rows_at(full.at(table), tokens), wanted, 1).rmse;
        // In fp32, two sums of 128 terms in their own orders. In bf16, the whole table's own error.
        EXPECT_LT(lab::compare_to_scale(grad, wanted, 1).rmse,
                  std::max(0x1p-24 * std::sqrt(2 * 128), 2 * own_error))
            << table << (tied ? ", tied" : "");
      }
    }
  }
}

TEST_P(TokenRowsTest, TakeFarLessMemoryThanTheEmbeddingsGradient) {
  Config large = kQwen3;
  large.vocab = 1 << 17;
  const auto bytes_with = [&](const std::vector<int32_t>& tokens) {
    return training_bytes(compute(), with_token_rows(large, tokens), {.seq = 32});
  };
  EXPECT_LT(bytes_with({1, 2, 3}) - bytes_with({}),
            large.vocab * large.channels * size_of(compute().dtype) / 4);
}

KILN_ON_ALL_TARGETS(TokenRowsTest);

TEST(NewTokens, GetARowInEachLayersOwnEmbeddingToo) {
  const HostWeights before = noisy_weights(kGemma4);
  const HostWeights after = with_vocab(before, kGemma4.vocab + 2);
  const Tensor& table = after["layer_wte.weight"];
  ASSERT_EQ(table.rows(), kGemma4.vocab + 2);
  EXPECT_TRUE(same_bytes(table.slice(0, kGemma4.vocab), before["layer_wte.weight"]));
  double sum = 0;
  for (int64_t row = 0; row < kGemma4.vocab; ++row) sum += table.as<float>()[row * table.cols()];
  EXPECT_FLOAT_EQ(*table.slice(kGemma4.vocab + 1, 1).as<float>(), sum / kGemma4.vocab);
}

}  // namespace
}  // namespace kiln::test
