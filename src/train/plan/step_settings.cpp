#include "train/plan/step_settings.h"

#include <algorithm>

#include "core/check.h"

namespace kiln {

namespace {

bool chose_recompute(const TrainSettings& settings) {
  return settings.recompute != Recompute::kNone || settings.given.contains("--recompute");
}

RateFactors rate_factors(const TrainSettings& settings, const Config& config) {
  if (settings.head_lr_factor && config.tied)
    reject("--head-lr-factor: this model's head is its embedding; use --embedding-lr-factor");
  if ((settings.embedding_lr_factor || settings.head_lr_factor) && config.lora &&
      !config.lora.trains_embeddings && !config.lora.token_rows) {
    reject("--embedding-lr-factor and --head-lr-factor need --train-embeddings with --lora");
  }
  return {static_cast<float>(settings.embedding_lr_factor.value_or(1)),
          static_cast<float>(settings.head_lr_factor.value_or(1))};
}

}  // namespace

int64_t resolve_seq(std::optional<int64_t> seq, const Config& config, int64_t usual) {
  if (seq && *seq > config.context) {
    reject("--seq {}: the model's context is {} tokens", *seq, config.context);
  }
  return seq.value_or(std::min(config.context, usual));
}

StepSettings step_settings(const TrainSettings& settings, const Config& config) {
  StepSettings step{.seq = resolve_seq(settings.seq, config),
                    .dropout = settings.dropout,
                    .recompute = settings.recompute,
                    .adamw = {.beta1 = settings.beta1,
                              .beta2 = settings.beta2,
                              .weight_decay = settings.weight_decay,
                              .clip = settings.clip},
                    .rate_factors = rate_factors(settings, config),
                    .outliers = {settings.skip_loss_z, settings.skip_norm_z},
                    .seed = static_cast<uint64_t>(settings.seed),
                    .graph = !settings.no_graph,
                    .balance_weight = settings.balance_weight};
  if (settings.balance_weight && config.experts == 0)
    reject("--balance-weight: this model has no experts");
  // Those who quantise are short of memory, and activations would take more than the weights.
  if (config.lora.quantization != Quantization::kNone && !chose_recompute(settings))
    step.recompute = Recompute::kBlock;
  if (settings.optimizer_state == StateChoice::kBf16) step.optimizer_state = DType::kBF16;
  if (settings.optimizer == OptimizerChoice::kMuon) {
    if (settings.optimizer_state == StateChoice::kBf16)
      reject("--optimizer-state bf16 is for AdamW; --optimizer muon keeps its state in fp32");
    if (config.lora) reject("--optimizer muon is for whole matrices, and --lora trains with AdamW");
    step.muon = {.momentum = settings.muon_momentum,
                 .rate_factor = static_cast<float>(settings.muon_lr_factor.value_or(1))};
  }
  return step;
}

StepSettings fit_step(const TrainSettings& settings, const Config& config, const Compute& compute,
                      const BytesFor& bytes_for, const distributed::ProcessGroup& group,
                      bool has_examples, std::shared_ptr<const Objective> objective) {
  StepSettings unsized = step_settings(settings, config);
  unsized.objective = std::move(objective);
  unsized.packed = has_examples || settings.document_mask == DocumentMaskChoice::kOn;
  if (unsized.optimizer_state == DType::kBF16 && compute.dtype != DType::kBF16)
    reject("--optimizer-state bf16 needs a GPU and --precision bf16 or fp8; this run is in fp32");
  check_parameters_fit(compute, config, unsized.optimizer_state);
  const Backend& backend = *compute.backend;
  const auto fit_to = [&](std::optional<int64_t> batch, std::optional<int64_t> tokens) {
    return fit_batch(unsized, {batch, tokens, group.ranks(), has_examples || config.lora},
                     bytes_for, usable_by_rank(backend, group), [&](int64_t needed) {
                       return describe_rank_shortfall(backend, group, needed);
                     });
  };
  StepSettings own = fit_to(settings.batch, settings.tokens_per_step);
  const std::vector<int64_t> batches = group.gather(own.batch);
  const int64_t least = *std::min_element(batches.begin(), batches.end());
  // A batch that was split to fit keeps the size of its step.
  return least == own.batch
             ? own
             : fit_to(least, settings.batch ? own.tokens() : settings.tokens_per_step);
}

}  // namespace kiln
