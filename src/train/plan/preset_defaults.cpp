#include "train/plan/preset_defaults.h"

#include <cmath>
#include <numeric>

#include "model/presets.h"

namespace kiln {
namespace {

/// A step has about this many times the square root of the run's tokens. So a run that is four
/// times as long takes twice as many steps, of twice the size.
constexpr double kStepFactor = 2.5;

/// The embedding and the head are left out, since their size follows the tokenizer's.
double compute_optimal_tokens(const Config& config) {
  constexpr double kTokensPerParameter = 20;
  const int64_t in_blocks = config.parameter_count() - 2 * config.vocab * config.channels;
  return kTokensPerParameter * static_cast<double>(in_blocks);
}

/// A power of two has many ways to split into micro-batches. Each rank gets as many rows.
int64_t rows_per_step(double tokens, const Config& config, int64_t seq, int64_t ranks) {
  // For each weight, Muon takes about 25 · channels FLOPs in a step, and each token takes 6. In a
  // smaller step than this, Muon would add over a quarter to the blocks' arithmetic.
  const auto least = static_cast<double>(16 * config.channels);
  constexpr double kMost = 1 << 22;
  const double rows =
      std::clamp(kStepFactor * std::sqrt(tokens), least, kMost) / static_cast<double>(seq);
  return round_up(int64_t{1} << std::lround(std::log2(rows)), ranks);
}

void set_optimizer_defaults(TrainSettings& settings, const Config& config) {
  const std::set<std::string> chosen = chosen_names(settings);
  const auto offer = [&](const char* flag, auto& member, const auto& value) {
    if (!chosen.contains(flag)) member = value;
  };
  const bool is_for_gpu = config.layers >= kLeastGpuDepth;
  const bool has_muon = settings.optimizer == OptimizerChoice::kMuon;
  // The rate is stated for k12, and falls with the square root of the model's width.
  constexpr double kChannelsOfK12 = 768;
  const double rate = (is_for_gpu ? 3.2e-3 : 5e-3) *
                      std::sqrt(kChannelsOfK12 / static_cast<double>(config.channels));
  offer("--lr", settings.lr, has_muon ? rate : rate / 4);
  // This embedding starts 50 times as large as the usual one, so it needs larger steps.
  if (settings.init == InitChoice::kZero)
    offer("--embedding-lr-factor", settings.embedding_lr_factor, is_for_gpu ? 30 : 10);
  if (!is_for_gpu) return;
  // These presets take larger batches, whose gradients are less noisy and need less momentum.
  if (has_muon) offer("--muon-momentum", settings.muon_momentum, 0.88F);
  offer("--beta1", settings.beta1, 0.75F);
  // Most of the vocabulary is missing from any one batch, so the second moments of its embeddings
  // must average over many steps.
  offer("--beta2", settings.beta2, 0.995F);
}

}  // namespace

bool leaves_size_open(const TrainSettings& settings) {
  return (settings.tokens || settings.minutes) && settings.model.empty();
}

int64_t depth_for_budget(int64_t vocab, const std::function<double(const Config&)>& tokens_for) {
  const auto mismatch = [&](int64_t depth) {
    const Config config = k_preset(depth, vocab);
    return std::abs(std::log(tokens_for(config) / compute_optimal_tokens(config)));
  };
  int64_t depth = kLeastDepth;
  while (depth < kMostDepth && mismatch(depth + 2) < mismatch(depth)) depth += 2;
  return depth;
}

double useful_tokens(double tokens, int64_t tokens_per_epoch) {
  return std::min(tokens, static_cast<double>(kMostUsefulEpochs * tokens_per_epoch));
}

double default_preset_tokens(const Config& config, int64_t tokens_per_epoch) {
  return useful_tokens(compute_optimal_tokens(config), tokens_per_epoch);
}

double preset_tokens_in(int64_t steps) {
  return std::pow(kStepFactor * static_cast<double>(steps), 2);
}

TrainSettings with_preset_defaults(TrainSettings settings) {
  const std::set<std::string> chosen = chosen_names(settings);
  if (settings.init == InitChoice::kAuto) settings.init = InitChoice::kZero;
  if (settings.document_mask == DocumentMaskChoice::kAuto)
    settings.document_mask = DocumentMaskChoice::kOn;
  // Muon keeps its state in fp32.
  if (settings.optimizer_state == StateChoice::kFp32 && !chosen.contains("--optimizer"))
    settings.optimizer = OptimizerChoice::kMuon;
  if (!chosen.contains("--batch")) settings.batch = std::nullopt;
  return settings;
}

bool defaults_to_fp8(const Config& config, const DeviceInfo& device) {
  constexpr int64_t kNarrowest = 576;  // SmolLM2-135M's, where FP8 was measured to pay.
  const bool was_measured =
      device.name.starts_with("NVIDIA H100") || device.name.starts_with("NVIDIA H200");
  return was_measured && device.has_fp8 && config.channels >= kNarrowest;
}

TrainSettings with_sized_defaults(TrainSettings settings, const Config& config, double tokens,
                                  const Compute& compute) {
  set_optimizer_defaults(settings, config);
  const DeviceInfo& device = compute.backend->info();
  const int64_t seq = settings.seq.value_or(config.context);
  if (!settings.batch && !settings.tokens_per_step)
    settings.tokens_per_step = rows_per_step(tokens, config, seq, compute.ranks()) * seq;
  // The CPU keeps the usual micro-batch, since the largest that fits would take all of its memory.
  if (!device.is_gpu && !settings.batch && !settings.given.contains("--batch"))
    settings.batch = std::gcd(settings.tokens_per_step.value_or(seq) / seq / compute.ranks(), 4);
  if (settings.compute.precision == PrecisionChoice::kAuto && defaults_to_fp8(config, device))
    settings.compute.precision = PrecisionChoice::kFp8;
  return settings;
}

float preset_weight_decay(const TrainSettings& settings, const Config& config) {
  if (config.layers < kLeastGpuDepth || chosen_names(settings).contains("--weight-decay"))
    return settings.weight_decay;
  // Weight decay makes the weights forget an update over about 1 / (lr · decay) steps. The decay is
  // chosen so that this is a third of the run.
  const double decay =
      3 / (settings.lr.value_or(0) * static_cast<double>(settings.steps.value_or(0)));
  return static_cast<float>(std::round(100 * std::clamp(decay, 0.1, 0.4)) / 100);
}

}  // namespace kiln
