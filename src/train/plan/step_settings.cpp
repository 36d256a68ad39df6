#include "train/plan/step_settings.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/check.h"
#include "core/format_bytes.h"
#include "system/log.h"
#include "train/plan/placement.h"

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

/// A dry run may ask about more memory than this device has.
MemoryBudget budget_for(const TrainSettings& settings, const Backend& backend,
                        const distributed::ProcessGroup& group) {
  // On a card, --memory covers CUDA's context, its libraries and the graphs too.
  const int64_t reserve = backend.info().is_gpu ? 1 << 30 : 0;
  const int64_t free = usable_by_rank(backend, group);
  const auto asked = static_cast<int64_t>(settings.memory_gib.value_or(0) * (1 << 30));
  if (!settings.memory_gib || (asked - reserve > free && !settings.dry_run))
    return {free, [&](int64_t needed) { return describe_rank_shortfall(backend, group, needed); }};
  return {std::max<int64_t>(asked - reserve, 0), [asked, reserve](int64_t needed) {
            return fmt::format("needs {}{}, and --memory allows {}", format_bytes(needed),
                               reserve > 0 ? " beside 1 GiB for CUDA itself" : "",
                               format_bytes(asked));
          }};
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
  const Backend& backend = *compute.backend;
  const MemoryBudget budget = budget_for(settings, backend, group);
  const int64_t on_host = may_offload(settings, backend) ? usable_host_memory(backend) : 0;
  check_parameters_fit(compute, config, {budget.usable + on_host, budget.shortfall},
                       unsized.optimizer_state);
  // Dropout's masks and the experts' balance belong to a micro-batch, so on text its size stays.
  const bool adapts = has_examples || config.lora || (settings.dropout == 0 && config.experts == 0);
  const Recompute asked = unsized.recompute;
  unsized = placed(unsized, settings, config, backend, bytes_for, budget.usable, group);
  const auto fit_to = [&](std::optional<int64_t> batch, std::optional<int64_t> tokens) {
    return fit_batch(unsized, {batch, tokens, group.ranks(), adapts}, bytes_for, budget.usable,
                     budget.shortfall);
  };
  StepSettings own = fit_to(settings.batch, settings.tokens_per_step);
  const std::vector<int64_t> batches = group.gather(own.batch);
  const int64_t least = *std::min_element(batches.begin(), batches.end());
  // A batch that was split to fit keeps the size of its step.
  if (least != own.batch)
    own = fit_to(least, settings.batch ? own.tokens() : settings.tokens_per_step);
  check_host_memory(compute, config, own, group);
  if (unsized.recompute != asked) notice_once("to fit in memory, the run takes --recompute block");
  if (const std::vector<std::string_view> names = own.offload.names(); !names.empty())
    notice_once(fmt::format("to fit in memory, the run offloads its {}", fmt::join(names, ", ")));
  return own;
}

}  // namespace kiln
