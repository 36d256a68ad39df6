// What is decided before a step runs: memory, batch size, learning rate and the order of the data.

#include <cmath>
#include <numeric>

#include "cpu/simd.h"
#include "data/loader.h"
#include "model/presets.h"
#include "support.h"
#include "train/plan/fit_batch.h"
#include "train/plan/preset_defaults.h"

namespace kiln::test {
namespace {

TEST(Arena, ReusesTheFirstGapAndKnowsItsPeak) {
  Arena arena;
  Tensor first = arena.allocate({1000}, DType::kU8);
  const Tensor second = arena.allocate({100}, DType::kF32);
  const void* first_address = first.data();
  Tensor view = first.slice(10, 10);
  first = {};
  EXPECT_NE(arena.allocate({1}, DType::kU8).data(), first_address) << "a view holds the memory";
  view = {};
  EXPECT_EQ(arena.allocate({1024}, DType::kU8).data(), first_address);
  EXPECT_EQ(arena.peak_bytes(), 1024 + 512 + 256);
}

TEST(Arena, RefusesToOutgrowItsBuffer) {
  Arena arena(host_tensor({512}, DType::kU8));
  EXPECT_THROW(std::ignore = arena.allocate({513}, DType::kU8), Error);
}

TEST(Tensor, ChecksViewsAndElementTypes) {
  const Tensor tensor = host_tensor({2, 3});
  EXPECT_EQ(tensor.slice(1, 1).as<float>(), tensor.as<float>() + 3);
  EXPECT_THROW(std::ignore = tensor.slice(1, 2), Error);
  EXPECT_THROW(std::ignore = tensor.reshape({5}), Error);
  EXPECT_THROW(std::ignore = tensor.as<uint16_t>(), Error);
  EXPECT_THROW(Shape({int64_t{1} << 40, int64_t{1} << 40}), InputError);
}

TEST(Rounding, IsToNearestEvenOrUnbiased) {
  EXPECT_EQ(from_bf16(to_bf16(1 + 0x1p-8F)), 1);
  EXPECT_EQ(from_bf16(to_bf16(1 + 0x3p-8F)), 1 + 0x1p-6F);
  EXPECT_TRUE(std::isnan(from_bf16(to_bf16(NAN))));
  const float value = -1.2345678F;
  double sum = 0;
  for (uint32_t noise = 0; noise < 65536; ++noise)
    sum += from_bf16(to_bf16_stochastic(value, noise));
  EXPECT_EQ(sum / 65536, value);
}

TEST(SimdExp, IsWithinTwoUlp) {
  for (int i = -87000; i < 88000; i += 7) {
    const float x = static_cast<float>(i) / 1000;
    ASSERT_NEAR(cpu::simd_exp(x) / std::exp(double{x}), 1, 2 * 0x1p-23) << x;
  }
  EXPECT_EQ(cpu::simd_exp(-INFINITY), 0);
  EXPECT_TRUE(std::isnan(cpu::simd_exp(NAN)));
}

TEST(Config, PresetsHaveTheKnownSizes) {
  EXPECT_EQ(parse_config("d12", 0).value_or(Config()).parameter_count(), 124439808);
  EXPECT_EQ(parse_config("d48", 0).value_or(Config()).parameter_count(), 1557611200);
  EXPECT_EQ(parse_config("layers=2,heads=4,channels=60,context=41", 331), kOdd);
  expect_rejected([] { std::ignore = parse_config("layers=2,heads=7,channels=60", 9); },
                  {"7 heads", "60"});
  expect_rejected([] { std::ignore = parse_config("layer=2", 9); }, {"'layer=2'", "layers="});
  expect_rejected([] { std::ignore = parse_config("layers=2x", 9); }, {"'2x'"});
}

TEST(FreshWeights, FollowGpt2) {
  const HostWeights weights = fresh_weights(kSmall, 0);
  for (const Parameter& parameter : weights.parameters()) {
    const std::span<float> w = elements<float>(weights[parameter]);
    const auto count = static_cast<double>(w.size());
    const double rms = std::sqrt(std::inner_product(w.begin(), w.end(), w.begin(), 0.0) / count);
    double expected = parameter.part == "proj" || parameter.part == "down" ? 0.01 : 0.02;
    if (parameter.part.find("norm") != std::string::npos) expected = 1;
    if (parameter.name().ends_with("bias")) expected = 0;
    EXPECT_NEAR(rms, expected, expected == 1 ? 0 : 5 * expected / std::sqrt(2 * count))
        << parameter.name();
  }
}

TEST(Schedule, WarmsUpThenDecays) {
  const auto rates = [](Decay decay) {
    const Schedule schedule{decay, 2, 0.25, 20, 100};
    return std::vector{schedule.rate(0), schedule.rate(19), schedule.rate(40), schedule.rate(85)};
  };
  const auto near = [](const std::vector<float>& values) {
    return testing::Pointwise(testing::FloatNear(1e-6F), values);
  };
  EXPECT_THAT(rates(Decay::kCosine), near({0.1F, 2, 1.7803301F, 0.6263978F}));
  EXPECT_THAT(rates(Decay::kLinear), near({0.1F, 2, 1.625F, 0.78125F}));
  EXPECT_THAT(rates(Decay::kWsd), near({0.1F, 2, 2, 1.25F}));
  EXPECT_THAT(rates(Decay::kConstant), near({0.1F, 2, 2, 2}));
}

TokenStream counting(int64_t size) {
  const Tensor ids = host_tensor({size}, DType::kI32);
  std::iota(ids.as<int32_t>(), ids.as<int32_t>() + size, 0);
  return {ids, size};
}

/// The first token of each row that the loader deals.
std::vector<int32_t> dealt(int64_t rows_per_step, int64_t steps, uint64_t seed) {
  Loader loader(counting(61 * 4 + 3), rows_per_step, 4, seed);
  std::vector<int32_t> starts;
  for (int64_t step = 0; step < steps; ++step) {
    const std::span<int32_t> rows = elements<int32_t>(loader.rows(step));
    for (int64_t i = 0; i < rows_per_step * 4; ++i) {
      EXPECT_EQ(rows[i], rows[i / 4 * 4] + i % 4);
      EXPECT_EQ(rows[rows_per_step * 4 + i], rows[i] + 1);
      if (i % 4 == 0) starts.push_back(rows[i]);
    }
  }
  return starts;
}

TEST(Loader, DealsEachWindowOnceAnEpochInANewOrder) {
  const std::vector<int32_t> starts = dealt(2, 61, 1);
  const std::vector<int32_t> first(starts.begin(), starts.begin() + 61);
  const std::vector<int32_t> second(starts.begin() + 61, starts.end());
  EXPECT_EQ(std::set<int32_t>(first.begin(), first.end()).size(), 61);
  EXPECT_THAT(second, testing::UnorderedElementsAreArray(first));
  EXPECT_NE(first, second);
  EXPECT_FALSE(std::is_sorted(first.begin(), first.end()));
  EXPECT_EQ(starts, dealt(61, 2, 1));
  EXPECT_NE(starts, dealt(2, 61, 2));
}

TEST(Loader, CanStartAtAnyStep) {
  Loader loader(counting(61 * 4 + 3), 2, 4, 1);
  std::ignore = loader.rows(0);
  EXPECT_EQ(loader.rows(40).as<int32_t>()[0], dealt(2, 41, 1)[80]);
}

/// A row takes 100 MiB, or 10 with whole blocks recomputed, on top of 1000.
StepSettings fit(const BatchRequest& request, int64_t usable_mib) {
  const auto bytes = [](const StepSettings& s) {
    return (1000 + s.batch * (s.recompute == Recompute::kBlock ? 10 : 100)) << 20;
  };
  return fit_batch({.seq = 8}, request, bytes, usable_mib << 20,
                   [](int64_t needed) { return "needs " + std::to_string(needed >> 20); });
}

TEST(FitBatch, AutoTakesTheLargestThatFits) {
  for (int64_t rows = 1; rows < 100; ++rows) EXPECT_EQ(fit({}, 1050 + 100 * rows).batch, rows);
  const StepSettings divisor = fit({{}, 8 * 60}, 2799);
  EXPECT_EQ(divisor.batch, 15);
  EXPECT_EQ(divisor.micro_batches, 4);
  EXPECT_EQ(fit({{}, 8 * 60}, 100000).batch, 60);
}

TEST(FitBatch, EachRankGetsAMicroBatch) {
  const auto sizes = [](const BatchRequest& request) {
    const StepSettings settings = fit(request, 100000);
    return std::pair(settings.batch, settings.micro_batches);
  };
  EXPECT_THAT(sizes({16, {}, 3}), testing::Pair(16, 3));
  EXPECT_THAT(sizes({4, 8 * 20, 3}), testing::Pair(4, 5));
  EXPECT_THAT(sizes({30, 8 * 60, 4}), testing::Pair(15, 4));
  EXPECT_THAT(sizes({10, 8 * 20, 3}), testing::Pair(5, 4));
  // 12 rows would fit, but make 5 micro-batches for 4 ranks.
  EXPECT_EQ(fit({{}, 8 * 60, 4}, 2250).batch, 5);
  expect_rejected([] { fit({1, 8 * 3, 4}, 9000); }, {"3 rows", "4 ranks"});
}

TEST(FitBatch, ARunThatCannotFitSaysWhatWould) {
  expect_rejected([] { fit({16, {}}, 1500); },
                  {"needs 2600", "--batch 4 --tokens-per-step 128", "--recompute block"});
  expect_rejected([] { fit({16, {}}, 1050); }, {"--recompute block --batch 4"});
  expect_rejected([] { fit({16, {}}, 900); }, {"smaller model"});
  expect_rejected([] { fit({16, 100}, 9000); }, {"--tokens-per-step 100", "128"});
}

TEST(PresetDefaults, TakeFp8OnlyWhereItWasMeasured) {
  const auto takes_fp8 = [](const char* card, int64_t depth) {
    DeviceInfo device{card, true, {}, {}};
    device.has_fp8 = true;
    return defaults_to_fp8(k_preset(depth, kGpt2Vocab), device);
  };
  EXPECT_TRUE(takes_fp8("NVIDIA H100 80GB HBM3", 10));
  EXPECT_TRUE(takes_fp8("NVIDIA H200", 12));
  EXPECT_FALSE(takes_fp8("NVIDIA H200", 8));
  for (const char* card : {"NVIDIA GeForce RTX 4090", "NVIDIA L40S", "NVIDIA B200"})
    EXPECT_FALSE(takes_fp8(card, 12)) << card;
}

}  // namespace
}  // namespace kiln::test
