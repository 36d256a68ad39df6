// A short run of each family in each precision, against its stored losses. This notices a change
// that moves the kernels and their references alike.

#include "loss_curves.h"
#include <fmt/format.h>
#include <map>
#include <sstream>
#include "support.h"
#include "train/loop/engine.h"

namespace kiln::test {
namespace {

constexpr int64_t kSteps = 20;
constexpr int64_t kEvery = 5;
constexpr double kRate = 2e-3;

/// Each token follows from the one before it, so the loss falls steeply.
Batch learnable_batch(const Config& config, int64_t step) {
  Batch batch = random_batch(config, 4, 64, step);
  const std::span<int32_t> tokens = elements<int32_t>(batch.tokens);
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    const auto next = static_cast<int32_t>((7 * tokens[i] + 3) % config.vocab);
    batch.targets.as<int32_t>()[i] = next;
    if ((i + 1) % 8 != 0) tokens[i + 1] = next;
  }
  return batch;
}

std::vector<double> curve_of(const Compute& on, const Family& family, double rate) {
  // With a smaller embedding, a family whose norms follow its branches would hardly learn.
  const std::string shape = fmt::format(
      "arch={},layers=4,heads=2,channels=128,context=64,initial_deviation=0.1", family.name);
  // These use what sets a family apart. DeltaNet has sizes that its tuned kernels take. A token
  // picks all experts, so that no rounding can change a route.
  const std::string delta = ",delta_value_heads=8,delta_key_size=128,delta_value_size=128";
  const std::string experts = ",experts=4,active_experts=4";
  const std::string more = std::map<std::string_view, std::string>{
      {"mistral", ",window=9"},
      {"granite", ",embedding_scale=2,branch_scale=0.5,logit_divisor=1.5"},
      {"gemma4", ",window=9,window_interval=2,shared_kv_layers=2,layer_input_size=64"},
      {"qwen3_5", delta},
      {"qwen3_5_moe", delta + experts},
      {"qwen3_moe", experts},
      {"granitemoe", experts},
      {"gpt_oss", experts}}[family.name];
  const Config config = parse_config(shape + more, 331).value_or(Config());
  Engine engine(on, fresh_weights(config, 0), {.batch = 4, .seq = 64});
  std::vector<double> losses;
  engine.run(
      kSteps, [&](int64_t step) { return learnable_batch(config, step); },
      {.decay = Decay::kConstant, .peak = rate},
      [&](const StepResult& result) {
        if (result.step % kEvery == 0) losses.push_back(result.loss);
      });
  return losses;
}

/// The largest distance from the stored curve, in nats.
double distance(const std::string& name, const std::vector<double>& found) {
  const std::size_t at = kLossCurves.find("\n" + name + " ");
  if (at == std::string_view::npos) return INFINITY;
  std::istringstream line{std::string(kLossCurves.substr(at + name.size() + 1))};
  double largest = 0;
  for (const double loss : found) {
    double stored = NAN;
    line >> stored;
    if (!(std::abs(loss - stored) <= largest)) largest = std::abs(loss - stored);
  }
  return largest;
}

class LossCurves : public TargetTest {
 protected:
  /// Another card or library rounds its own way. `limit` allows for that, and not for a learning
  /// rate that is a fifth too high.
  static void check(const Compute& on, std::string_view precision, double limit) {
    std::string lines;
    for (const Family* family : all_families()) {
      const std::string name = fmt::format("{} {}", family->name, precision);
      const std::vector<double> found = curve_of(on, *family, kRate);
      EXPECT_LT(distance(name, found), limit) << name;
      lines += fmt::format("{} {:.4f}\n", name, fmt::join(found, " "));
    }
    if (HasFailure()) fmt::print("{}", lines);
    EXPECT_GT(distance(fmt::format("gpt2 {}", precision), curve_of(on, kGpt2Family, 1.2 * kRate)),
              limit);
  }
};

TEST_P(LossCurves, AreTheStoredOnes) {
  Compute on = compute();
  if (on.dtype == DType::kF32) {
    check(on, "fp32", 0x1p-10);
    return;
  }
  check(on, "bf16", 0x1p-6);
  on.fp8 = true;
  if (on.backend->info().has_fp8) check(on, "fp8", 0x1p-4);
}

INSTANTIATE_TEST_SUITE_P(On, LossCurves, testing::Values(kCpu, kGpuFp32, kGpuBf16),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace kiln::test
