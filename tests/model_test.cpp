// The config, the parameter table, frozen parameters, and batches with masks and packed rows.

#include <cmath>
#include <numeric>

#include "formats/hf_model.h"
#include "lab/compare.h"
#include "lab/whole_pass.h"
#include "ops/cross_entropy.h"
#include "support.h"
#include "train/loop/engine.h"

namespace kiln::test {
namespace {

using testing::HasSubstr;

TEST(Config, ReadsBackWhatItPrints) {
  for (const Config& config : {kSmall, kOdd, kQwen3, kOddQwen2, kGranite, kOlmo3, kPhi3, kQwen35,
                               kGemma3, kGemma4, kQwen3Moe, kQwen35Moe, kGptOss, kGemma4Moe})
    EXPECT_EQ(parse_config(to_string(config), 0), config);
  EXPECT_EQ(to_string(kOdd), "layers=2,heads=4,channels=60,context=41,vocab=331");
  const Config llama_1b =
      parse_config("arch=llama,layers=16,heads=32,kv_heads=8,channels=2048,mlp=8192", 128256)
          .value_or(Config());
  EXPECT_EQ(llama_1b.parameter_count(), 1235814400);
}

TEST(Config, NamesTheSizesThatItNeeds) {
  for (const char* spec : {"layers=2,heads=2", "heads=2,channels=8", "layers=2,channels=8"})
    expect_rejected([&] { std::ignore = parse_config(spec, 9); },
                    {"layers=, heads= and channels="});
}

TEST(Config, RefusesWhatItsFamilyCannotHave) {
  for (const auto& [fields, phrase] : std::map<std::string, std::string>{
           {"kv_heads=2", "gpt2 cannot have kv_heads"},
           {"rope_theta=5e5", "rope_theta"},
           {"arch=llama,window=8", "window"},
           {"arch=llama,kv_heads=3", "3 kv_heads"},
           {"arch=qwen3,head_size=7", "even"},
           {"arch=mistral,qkv_bias=true", "mistral cannot have qkv_bias"},
           {"arch=llama,branch_scale=0.5", "branch_scale"},
           {"arch=qwen3,rope_fraction=0.5", "rope_fraction"},
           {"arch=llama,rope_factor=8", "no use"},
           {"arch=llama,rope_scaling=yarn", "rope_original_context"},
           {"arch=gemma", "llama, mistral"},
           {"arch=llama,attention_interval=2", "delta_ fields"},
           {"arch=qwen3_5,delta_value_heads=6", "do not divide"},
           {"arch=qwen3_5,delta_key_size=256", "0 to 128"},
           {"arch=gemma3,layer_input_size=8", "gemma3 cannot have"},
           {"arch=gemma4,shared_kv_layers=1", "shared_kv_layers"},
           {"arch=llama,experts=4,active_experts=2", "llama cannot have experts"},
           {"arch=gpt_oss,active_experts=9", "cannot pick 9"},
           {"arch=gpt_oss,experts=513", "0 to 512"},
           {"arch=granitemoe,renormalise_gates=false", "renormalise_gates"},
           {"norm_epsilon=nan", "norm_epsilon"},
           {"tied=2", "false, true"}}) {
    expect_rejected(
        [&, own = fields] { std::ignore = parse_config("layers=1,heads=4,channels=64," + own, 9); },
        {phrase});
  }
}

bool only_the_last_blocks_mlp(const Parameter& p) {
  return p.layer == 1 && (p.module == "up" || p.module == "down");
}
bool only_matrices(const Parameter& p) { return p.is_block_matrix(); }
bool all_but_matrices(const Parameter& p) { return !p.is_block_matrix(); }
bool only_positions_and_biases(const Parameter& p) {
  return p.module == "wpe" || p.is_bias() || p.module == "k_norm";
}
constexpr std::array kSubsets{only_the_last_blocks_mlp, only_matrices, all_but_matrices,
                              only_positions_and_biases};

TEST(ParameterTable, GivesEachParameterMemoryOfItsOwn) {
  for (const Config& config : {kOdd, kQwen3, kOddQwen2, kOlmo3, kPhi3, kQwen35, kGemma4}) {
    for (const auto trains : kSubsets) {
      const ParameterTable table(config, trains);
      std::map<bool, std::vector<int>> uses{{true, std::vector<int>(table.trainable.size())},
                                            {false, std::vector<int>(table.frozen.size())}};
      for (const Parameter& parameter : table.parameters) {
        const Span region = table.layout_of(parameter).regions.at(Layout::region_of(parameter));
        ASSERT_GE(parameter.offset, region.first);
        ASSERT_LE(parameter.offset + parameter.stored_size(), region.end());
        for (int64_t i = 0; i < parameter.stored_size(); ++i)
          ++uses[parameter.trainable][parameter.offset + i];
      }
      for (const auto& [trainable, counts] : uses)
        EXPECT_TRUE(counts.empty() || std::ranges::max(counts) == 1);
    }
  }
  expect_rejected([] { ParameterTable(kQwen3, [](const Parameter& p) { return p.part == "q"; }); },
                  {"blocks.0.q.weight", "blocks.0.k.weight"});
}

class Model : public TargetTest {
 protected:
  /// For two ways to the same result, each of which rounds about 20 times, in sums of up to 512.
  static double tolerance() {
    return (compute().dtype == DType::kBF16 ? 0x1p-8 : 0x1p-24 * std::sqrt(512)) *
           std::sqrt(2 * 20);
  }
  static void expect_close(const Tensor& found, const Tensor& wanted, const std::string& what) {
    EXPECT_LT(lab::compare_to_scale(found, wanted, 1).rmse, tolerance()) << what;
  }

  /// With a rate of 0, so that each step sees the same weights.
  static std::pair<double, HostWeights> last_of_steps(const Config& config,
                                                      const StepSettings& settings,
                                                      const std::vector<Batch>& batches,
                                                      const Compute& on = compute()) {
    Engine engine(on, noisy_weights(config), settings);
    double loss = 0;
    engine.run(
        std::ssize(batches), [&](int64_t step) { return batches[step]; },
        {.decay = Decay::kConstant}, [&](const StepResult& result) { loss = result.loss; });
    return {loss, lab::download_gradients(*on.backend, engine.state().weights)};
  }
};

TEST_P(Model, FreezingSomeParametersLeavesTheOthersGradientsAsTheyWere) {
  for (const Config& config : {kSmall, kQwen3, kQwen35, kGemma4, kGptOss, kGemma4Moe}) {
    const Batch batch = random_batch(config, 2, 64);
    const HostWeights weights = noisy_weights(config);
    const lab::WholePass all = lab::run_whole_pass(compute(), weights, batch);
    for (const auto trains : kSubsets) {
      const lab::WholePass some = lab::run_whole_pass(compute(), weights, batch, trains);
      EXPECT_TRUE(same_bytes(some.losses, all.losses));
      for (const Parameter& parameter : weights.parameters()) {
        if (trains(parameter) && parameter.role != Role::kConstant)
          expect_close(some.grads[parameter], all.grads[parameter], parameter.name());
      }
    }
  }
}

TEST_P(Model, OnlyTrainableParametersChangeOrTakeOptimizerMemory) {
  // In bf16 already, so that a frozen parameter comes back with the same bits.
  const HostWeights start = noisy_weights(kSmall);
  for (const Parameter& parameter : start.parameters())
    convert_on_host(with_dtype(start[parameter], DType::kBF16), start[parameter]);
  for (const auto trains : kSubsets) {
    Engine engine(
        compute(), start,
        {.batch = 2, .seq = 64, .dropout = 0.1F, .muon = MuonSettings{}, .trains = trains});
    engine.run(
        2, [](int64_t step) { return random_batch(kSmall, 2, 64, step); },
        {.peak = 1e-3, .steps = 2}, [](const StepResult&) {});
    const HostWeights end = engine.snapshot().weights();
    for (const Parameter& parameter : start.parameters())
      EXPECT_NE(same_bytes(end[parameter], start[parameter]), trains(parameter))
          << parameter.name();
  }
  Config deep = kSmall;
  deep.layers = 200;
  const int64_t bytes = training_bytes(
      compute(), deep, {.recompute = Recompute::kBlock, .trains = only_the_last_blocks_mlp});
  const int64_t for_the_weights = deep.parameter_count() * size_of(compute().dtype);
  const int64_t for_a_small_model =
      training_bytes(compute(), kSmall, {.recompute = Recompute::kBlock});
  EXPECT_LT(bytes, for_the_weights + for_the_weights / 20 + for_a_small_model);
}

TEST_P(Model, AnUntiedEmbeddingsGradientDoesNotPileUpOverSteps) {
  const Batch batch = random_batch(kQwen3, 2, 64);
  const StepSettings settings{.batch = 2, .seq = 64};
  const HostWeights alone = last_of_steps(kQwen3, settings, {batch}).second;
  const HostWeights after_another =
      last_of_steps(kQwen3, settings, {random_batch(kQwen3, 2, 64, 7), batch}).second;
  expect_close(after_another["wte.weight"], alone["wte.weight"], "wte");
}

/// Sequences of these lengths, each alone in a row or all in one. The first 3 targets of each are
/// not scored, and later sequences weigh more.
Batch sequences(const Config& config, const std::vector<int32_t>& lengths, int64_t seq,
                bool packed) {
  const Batch source = random_batch(config, std::ssize(lengths), seq);
  Batch batch = Batch::of_planes(
      host_tensor(Batch::planes_shape(packed ? 1 : std::ssize(lengths), seq, packed), DType::kI32));
  std::ranges::fill(elements<int32_t>(batch.targets), kNoTarget);
  int32_t start = 0;
  for (int32_t i = 0; i < std::ssize(lengths); ++i) {
    for (int32_t t = 0; t < lengths[i]; ++t) {
      const int64_t at = packed ? start + t : i * seq + t;
      batch.tokens.as<int32_t>()[at] = source.tokens.as<int32_t>()[i * seq + t];
      if (t >= 3) batch.targets.as<int32_t>()[at] = source.targets.as<int32_t>()[i * seq + t];
      if (t >= 3) batch.loss_weights.as<float>()[at] = static_cast<float>(i + 1);
      if (packed) batch.positions.as<int32_t>()[at] = t;
      if (packed) batch.sequence_starts.as<int32_t>()[at] = start;
    }
    start += lengths[i];
  }
  return batch;
}

TEST_P(Model, PackedRowsAndAnySplitIntoMicroBatchesGiveTheSameLossAndGradients) {
  const std::vector<int32_t> lengths{70, 2, 37, 19};
  for (Config config :
       {kSmall, kQwen3, kOddQwen2, kOlmo3, kQwen35, kGemma4, with_fixed_routes(kGptOss)}) {
    config.context = 128;
    const Batch apart = sequences(config, lengths, 128, false);
    const auto [wanted_loss, wanted] = last_of_steps(config, {.batch = 4, .seq = 128}, {apart});
    const HostWeights exact =
        last_of_steps(config, {.batch = 4, .seq = 128}, {apart}, compute_for(kCpu)).second;
    // One of these micro-batches has no scored token at all.
    for (const auto& [loss, found] :
         {last_of_steps(config, {.batch = 1, .seq = 128, .micro_batches = 4}, {apart}),
          last_of_steps(
              config, {.batch = 1, .seq = 128, .packed = true},
              {sequences(config, lengths, 128, true), sequences(config, lengths, 128, true)})}) {
      EXPECT_NEAR(loss, wanted_loss, tolerance());
      for (const Parameter& parameter : found.parameters()) {
        if (parameter.role == Role::kConstant) continue;
        if (compute().dtype == DType::kF32) {
          expect_close(found[parameter], wanted[parameter], parameter.name());
          continue;
        }
        // The softmax's gradient is a small difference of large terms, so no count of roundings
        // bounds the queries' and keys' in bf16. The unpacked step's own error is the yardstick.
        const double unpacked = lab::compare_to_scale(wanted[parameter], exact[parameter], 1).rmse;
        EXPECT_TRUE(std::isfinite(unpacked)) << parameter.name();
        EXPECT_LT(lab::compare_to_scale(found[parameter], exact[parameter], 1).rmse, 2 * unpacked)
            << parameter.name();
      }
    }
  }
}

TEST_P(Model, AStateThatHardlyDecaysStillEndsWithItsSequence) {
  const HostWeights weights = noisy_weights(kQwen35);
  std::ranges::fill(elements<float>(weights["blocks.0.a_log"]), std::log(0.05F));
  const auto losses_of = [&](const Batch& batch) {
    return lab::run_whole_pass(compute(), weights, batch).losses.flat();
  };
  const Batch packed = sequences(kQwen35, {70, 58}, 128, true);
  const Tensor second = losses_of(packed).slice(70, 58);
  expect_close(second, losses_of(sequences(kQwen35, {70, 58}, 128, false)).slice(128, 58), "alone");
  // No bit of the second sequence depends on the first, unless the two are one.
  for (int32_t& token : elements<int32_t>(packed.tokens).first(70)) token = (token + 1) % 331;
  EXPECT_TRUE(same_bytes(losses_of(packed).slice(70, 58), second));
  std::ranges::fill(elements<int32_t>(packed.sequence_starts), 0);
  EXPECT_FALSE(same_bytes(losses_of(packed).slice(70, 58), second));
}

TEST_P(Model, TheLossIsTheWeightedMeanOfTheScoredTokens) {
  const Batch batch = sequences(kSmall, {64, 5}, 64, false);
  const Tensor losses = lab::run_whole_pass(compute(), noisy_weights(kSmall), batch).losses;
  const std::span<float> weights = elements<float>(batch.loss_weights);
  const double wanted =
      std::inner_product(weights.begin(), weights.end(), losses.as<float>(), 0.0) / (61 + 2 * 2);
  EXPECT_NEAR(last_of_steps(kSmall, {.batch = 2, .seq = 64}, {batch}).first, wanted, tolerance());
}

KILN_ON_ALL_TARGETS(Model);

TEST(Batch, ThatWouldGiveAWrongResultIsRefused) {
  const auto error_after = [](const std::function<void(Batch&)>& change) -> std::string {
    Batch batch = sequences(kSmall, {8, 8}, 16, true);
    change(batch);
    try {
      const Batch prepared =
          Batch::of_planes(host_tensor(Batch::planes_shape(1, 16, true), DType::kI32));
      prepare_batch(batch, kSmall, prepared);
      mean_cross_entropy()->weigh(prepared);
    } catch (const Error& error) {
      return error.what();
    }
    return "";
  };
  EXPECT_EQ(error_after([](Batch&) {}), "");
  EXPECT_THAT(error_after([](Batch& b) { b.tokens.as<int32_t>()[3] = 331; }),
              HasSubstr("token 331"));
  EXPECT_THAT(error_after([](Batch& b) { b.positions.as<int32_t>()[3] = 128; }),
              HasSubstr("position 128"));
  EXPECT_THAT(error_after([](Batch& b) { b.sequence_starts.as<int32_t>()[12] = 0; }),
              HasSubstr("token 12"));
  EXPECT_THAT(error_after([](Batch& b) { b.loss_weights.as<float>()[0] = 1; }),
              HasSubstr("target -1"));
  EXPECT_THAT(
      error_after([](Batch& b) { std::ranges::fill(elements<float>(b.loss_weights), 0.0F); }),
      HasSubstr("no token"));
  EXPECT_THAT(error_after([](Batch& b) { b.loss_weights.as<float>()[7] = -1; }),
              HasSubstr("below 0"));
  EXPECT_THAT(error_after([](Batch& b) { b.sequence_starts = {}; }), HasSubstr("packed"));
}

TEST(Loading, HoldsOneTensorOnTheHostAtATime) {
  int64_t alive = 0;
  int64_t most_alive = 0;
  std::vector<int64_t> order;
  WeightSource counted = fresh_weights(kQwen3, 0);
  counted.read = [&, read = counted.read](const Parameter& parameter) {
    const Tensor tensor = read(parameter);
    most_alive = std::max(most_alive, ++alive);
    order.push_back(parameter.index);
    return Tensor(tensor.data(), tensor.shape(), tensor.dtype(),
                  {tensor.data(), [&alive, tensor](void*) { --alive; }});
  };
  const Engine engine(compute_for(kCpu), counted, {.trains = only_matrices});
  std::vector<int64_t> each_once(ParameterTable(kQwen3).parameters.size());
  std::iota(each_once.begin(), each_once.end(), 0);
  EXPECT_EQ(order, each_once);
  const TempFolder folder;
  write_hf_model(counted, {}, folder / "model");
  EXPECT_EQ(most_alive, 1);
  const WeightSource stored = open_hf_model(folder / "model");
  EXPECT_EQ(stored.config, kQwen3);
  EXPECT_TRUE(same_bytes(flattened(stored), flattened(counted)));
}

}  // namespace

}  // namespace kiln::test
