#include "infer/generate.h"

#include <cmath>
#include <numeric>

#include "infer/batch_generator.h"
#include "lab/compare.h"
#include "lab/verify.h"
#include "settings/compute_settings.h"
#include "support.h"
#include "system/utf8.h"

namespace kiln::test {
namespace {

class Generating : public TargetTest {
 protected:
  /// In planned memory, so that a plan which is too small fails.
  static Generation run(const Config& config, int64_t prompt_size,
                        const GenerationSettings& settings, const TokenListener& listener = {}) {
    const Compute on = compute();
    const Tensor prompt = lab::random_tokens({prompt_size}, config.vocab, Random(1, Purpose::kLab));
    const auto work = [&](Executor& executor) {
      return generate(executor, load_weights(executor, noisy_weights(config), on.dtype),
                      elements<int32_t>(prompt), settings, listener);
    };
    Workspace workspace(on, plan_bytes(on, work));
    return work(workspace.executor());
  }
};

TEST_P(Generating, DecodingGivesTheLogitsOfTheWholePassAtOddShapesToo) {
  for (const Config& config : {kSmall, kOdd, kQwen3, kOddQwen2, kGranite, kOlmo3, kPhi3, kGemma3,
                               kGemma4, with_fixed_routes(kQwen3Moe), with_fixed_routes(kQwen35Moe),
                               with_fixed_routes(kGptOss), with_fixed_routes(kGemma4Moe)}) {
    const Compute on = compute();
    Executor executor(*on.backend, *on.backend);
    const Weights weights = load_weights(executor, noisy_weights(config), on.dtype);
    const auto on_device = [&](const Tensor& host) {
      Tensor device = executor.allocate(host.shape(), host.dtype());
      on.backend->upload(host, device);
      return device;
    };
    const Tensor tokens =
        on_device(lab::random_tokens({1, 37}, config.vocab, Random(1, Purpose::kLab)));
    const Tensor wanted =
        on.backend
            ->download(logits_of(executor, weights, hidden_states(executor, weights, {tokens})))
            .matrix();
    const KvCache cache(executor, weights, 1, 37);
    prefill(executor, weights, tokens.flat().slice(0, 30).reshape({1, 30}), cache);
    for (int32_t t = 30; t < 37; ++t) {
      const Tensor position = on_device({&t, {1}, DType::kI32});
      const Tensor found = on.backend->download(decode(
          executor, weights,
          {.tokens = tokens.flat().slice(t, 1).reshape({1, 1}), .positions = position}, cache));
      // Each side rounds about 20 times on the way, in sums of up to 512.
      const double roundoff = on.dtype == DType::kBF16 ? 0x1p-8 : 0x1p-24 * std::sqrt(512);
      EXPECT_TRUE(
          lab::compare_to_scale(found, wanted.slice(t, 1), roundoff * std::sqrt(2 * 20)).passed)
          << t;
    }
  }
}

TEST_P(Generating, ReplayEqualsEagerPastTheWindow) {
  if (!GetParam().gpu) GTEST_SKIP() << "the CPU has no graphs";
  for (const auto& [config, samples] :
       {std::pair{kSmall, 1}, {kSmall, 3}, {kQwen3, 3}, {kQwen35, 3}}) {
    GenerationSettings settings{
        .max_tokens = 300, .window = 128, .vocab = kSmall.vocab, .samples = samples};
    const Generation replayed = run(config, 20, settings);
    settings.graph = false;
    EXPECT_EQ(run(config, 20, settings).samples, replayed.samples);
    EXPECT_EQ(std::ranges::count(replayed.samples, replayed.samples[0]), 1);
  }
}

TEST_P(Generating, EachSampleEndsAtItsOwnStopAndIsStreamedWhole) {
  GenerationSettings settings{.max_tokens = 90, .window = 41, .vocab = 20, .samples = 10};
  const Generation endless = run(kOdd, 1, settings);
  settings.stop = {7, 11};
  std::vector<std::vector<int32_t>> streamed(settings.samples);
  const Generation stopped =
      run(kOdd, 1, settings, [&](int64_t sample, std::span<const int32_t> tokens) {
        streamed[sample].insert(streamed[sample].end(), tokens.begin(), tokens.end());
      });
  EXPECT_EQ(streamed, stopped.samples);
  for (int64_t sample = 0; sample < settings.samples; ++sample) {
    const std::vector<int32_t>& all = endless.samples[sample];
    EXPECT_THAT(all, testing::AllOf(testing::SizeIs(90), testing::Each(testing::Lt(20))));
    const auto stop =
        std::find_first_of(all.begin(), all.end() - 1, settings.stop.begin(), settings.stop.end());
    EXPECT_EQ(stopped.samples[sample], std::vector(all.begin(), stop + 1));
  }
}

/// Each request's new tokens, from one generator in planned memory.
std::vector<std::vector<int32_t>> answers(const Compute& on, const Config& config,
                                          const BatchLimits& limits,
                                          const std::vector<CompletionRequest>& requests) {
  std::vector<std::vector<int32_t>> all;
  const auto work = [&](Executor& executor) {
    const Weights weights = load_weights(executor, noisy_weights(config), on.dtype);
    BatchGenerator generator(executor, weights, config.vocab, limits);
    if (executor.dry()) return;
    std::vector<std::shared_ptr<Completion>> completions;
    for (const CompletionRequest& request : requests)
      generator.add(completions.emplace_back(std::make_shared<Completion>(request)));
    while (generator.size() > 0) generator.step();
    for (const std::shared_ptr<Completion>& completion : completions) {
      all.emplace_back();
      for (const ScoredToken& token : completion->take().tokens) all.back().push_back(token.id);
    }
  };
  Workspace workspace(on, plan_bytes(on, work));
  work(workspace.executor());
  return all;
}

/// Prompts that begin alike, of lengths on either side of a page's end, with several ways to
/// sample.
std::vector<CompletionRequest> mixed_requests(const Config& config) {
  const Tensor text = lab::random_tokens({80}, config.vocab, Random(1, Purpose::kLab));
  std::vector<CompletionRequest> requests;
  for (const int64_t size : {70, 70, 65, 64, 1, 33, 33}) {
    const int64_t i = std::ssize(requests);
    requests.push_back({.prompt = {text.as<int32_t>(), text.as<int32_t>() + size},
                        .max_tokens = 3 + 6 * i,
                        .sampler = {.sampling = {i % 3 == 0 ? 0 : 0.8F, i % 2 * 20},
                                    .min_p = i == 4 ? 0.2F : 0,
                                    .sample = i}});
  }
  return requests;
}

TEST_P(Generating, EachGreedyTokenOfABatchIsTheLikeliestByTheWholePass) {
  const Compute on = compute();
  Executor executor(*on.backend, *on.backend);
  for (const auto& [config, sequences] : {std::pair{kSmall, 1},
                                          {kSmall, 7},
                                          {kQwen3, 1},
                                          {kQwen3, 14},
                                          {kQwen35, 1},
                                          {kQwen35, 5},
                                          {kGemma4, 5},
                                          {with_fixed_routes(kQwen3Moe), 1},
                                          {with_fixed_routes(kGptOss), 14}}) {
    std::vector<CompletionRequest> requests = mixed_requests(config);
    for (CompletionRequest& request : requests) request.sampler = {.sampling = {0}};
    const std::vector<CompletionRequest> again = requests;
    requests.insert(requests.end(), again.begin(), again.end());
    const auto found = answers(on, config, {.sequences = sequences, .burst = 8}, requests);
    const Weights weights = load_weights(executor, noisy_weights(config), on.dtype);
    for (std::size_t i = 0; i < requests.size(); ++i) {
      std::vector<int32_t> ids = requests[i].prompt;
      ids.insert(ids.end(), found[i].begin(), found[i].end());
      const Tensor tokens = executor.allocate({1, std::ssize(ids)}, DType::kI32);
      on.backend->upload({ids.data(), tokens.shape(), DType::kI32}, tokens);
      const Tensor logits =
          on.backend
              ->download(logits_of(executor, weights, hidden_states(executor, weights, {tokens})))
              .matrix();
      for (int64_t t = std::ssize(requests[i].prompt); t < std::ssize(ids); ++t) {
        const std::span<float> row = elements<float>(logits.slice(t - 1, 1)).first(config.vocab);
        // Two logits may each be off by twice what the test above allows on average.
        const double roundoff = on.dtype == DType::kBF16 ? 0x1p-8 : 0x1p-24 * std::sqrt(512);
        const double largest = std::ranges::max(row);
        EXPECT_GE(row[ids[t]], largest - 4 * roundoff * std::sqrt(2 * 20) * largest)
            << i << " " << t;
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(On, Generating, testing::Values(kCpu, kGpuFp32, kGpuBf16),
                         testing::PrintToStringParamName());

/// In bf16, a batch rounds otherwise than a sequence alone.
class Fp32Generating : public TargetTest {};

TEST_P(Fp32Generating, BurstsAndSharedPagesGiveTheTokensThatTheHostPicksForEachAlone) {
  for (const Config& config : {kSmall, kQwen3, kQwen35}) {
    std::vector<CompletionRequest> requests = mixed_requests(config);
    const auto together = answers(compute(), config, {.sequences = 5, .burst = 8}, requests);
    for (CompletionRequest& request : requests) request.logprobs = 0;
    EXPECT_EQ(together, answers(compute(), config, {.sequences = 1}, requests));
    EXPECT_THAT(together.back(), testing::SizeIs(requests.back().max_tokens));
  }
}

INSTANTIATE_TEST_SUITE_P(On, Fp32Generating, testing::Values(kCpu, kGpuFp32),
                         testing::PrintToStringParamName());

/// Host logits after each of `tokens`, which one step of the CPU's generator takes `at_once` of.
Tensor logits_in_steps(const WeightSource& source, const LoadOptions& options,
                       std::vector<int32_t> tokens, int64_t at_once) {
  const Compute on = ComputeSettings{DeviceChoice::kCpu}.open_for_generation();
  Executor executor(*on.backend, *on.backend, on.options);
  const Weights weights = load_weights(executor, source, on.dtype, options);
  const KvCache one_page(executor, weights, 1, std::ssize(tokens));
  std::vector<int32_t> counting(tokens.size());
  std::iota(counting.begin(), counting.end(), 0);
  const Tensor all = host_tensor({std::ssize(tokens), source.config.padded_vocab()});
  for (int64_t first = 0; first < all.rows(); first += at_once) {
    const Batch batch{.tokens = {&tokens[first], {at_once, 1}, DType::kI32},
                      .positions = {&counting[first], {at_once, 1}, DType::kI32},
                      .page_tables = host_tensor({at_once, 1}, DType::kI32),
                      .state_slots = host_tensor({at_once, 1}, DType::kI32)};
    executor.copy(extend_sequences(executor, weights, batch, one_page,
                                   {Tensor(counting.data(), {1, at_once}, DType::kI32)}),
                  all.slice(first, at_once));
  }
  return all;
}

TEST(GeneratingOnTheCpu, NeitherTheBatchNorStorageInBf16ChangesABit) {
  std::vector<int32_t> tokens(14);
  std::iota(tokens.begin(), tokens.end(), 100);
  for (const Config& config : {kOdd, kOddQwen2, kQwen3, kGranite, kOlmo3, kPhi3, kQwen35, kGemma4,
                               kQwen35Moe, kGptOss, kGemma4Moe}) {
    const HostWeights weights = noisy_weights(config);
    for (const Parameter& parameter : weights.parameters()) {
      const Tensor& values = weights[parameter];
      if (parameter.shape.rank() == 2) convert_on_host(with_dtype(values, DType::kBF16), values);
    }
    const Tensor alone = logits_in_steps(weights, {}, tokens, 1);
    EXPECT_TRUE(same_bytes(logits_in_steps(weights, {}, tokens, 14), alone));
    EXPECT_TRUE(same_bytes(logits_in_steps(weights, {.frozen_in_bf16 = true}, tokens, 7), alone));
    EXPECT_TRUE(same_bytes(logits_in_steps(weights, {.frozen_in_bf16 = true}, tokens, 14), alone));
  }
}

TEST(Utf8Stream, PrintsACharacterSplitAcrossTokensWhole) {
  Utf8Stream stream;
  EXPECT_EQ(stream.push("a\xe0\xa6"), "a");
  EXPECT_EQ(stream.push("\x95"), "ক");
  EXPECT_EQ(stream.push("\x95 \xe0\xa6!\xf0\x9f"), "� �!");
  EXPECT_EQ(stream.finish(), "�");
}

}  // namespace
}  // namespace kiln::test
