#include "train/plan/placement.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/check.h"
#include "core/format_bytes.h"
#include "core/host_tensor.h"
#include "cuda/planned_gpu.h"
#include "system/log.h"

namespace kiln {
namespace {

using Fits = std::function<bool(const StepSettings&, int64_t batch)>;

StepSettings recomputing_all(StepSettings step) {
  step.recompute = Recompute::kBlock;
  return step;
}

/// Moves one thing after another, the cheapest first, until a micro-batch of `least` rows fits. A
/// block's input travels in far less time than the block takes, the optimizer's state once a step,
/// and the weights twice for each micro-batch.
StepSettings offloaded(StepSettings step, const Config& config, int ranks, int64_t least,
                       int64_t asked, const Fits& fits) {
  const auto is_short = [&] { return !fits(recomputing_all(step), least); };
  step.offload.activations = is_short();
  step.offload.optimizer = !config.lora && is_short();
  step.offload.weights = !step.is_sharded() && (config.lora || ranks == 1) && is_short();
  // Only a large micro-batch hides the weights' traffic. Beside them, the activations may fit
  // again.
  const int64_t batch = step.offload.weights ? asked : least;
  // A late update needs room of its own on the card, and is given up before the batch is.
  step.offload.late_update = step.offload.weights;
  if (step.offload.late_update && !fits(recomputing_all(step), batch))
    step.offload.late_update = false;
  step.offload.activations = false;
  if (fits(step, batch)) return step;
  step = recomputing_all(step);
  step.offload.activations = !fits(step, batch);
  return step;
}

}  // namespace

bool may_offload(const TrainSettings& settings, const Backend& backend) {
  return settings.offload || (backend.info().is_gpu && !settings.given.contains("--offload"));
}

int64_t usable_host_memory(const Backend& backend) {
  return cuda::is_planned_gpu(backend) ? cuda::kAnyMemory : free_host_memory();
}

StepSettings placed(StepSettings step, const TrainSettings& settings, const Config& config,
                    const Backend& backend, const BytesFor& bytes_for, int64_t usable,
                    const distributed::ProcessGroup& group) {
  if (settings.shard) step.shards = group;
  const bool may_shard =
      group.ranks() > 1 && !settings.shard && !settings.given.contains("--shard");
  const bool offloads = may_offload(settings, backend);
  if (!may_shard && !offloads) return step;

  const int64_t asked = settings.batch.value_or(1);
  const int64_t tokens = settings.tokens_per_step.value_or(asked * step.seq * group.ranks());
  check_step_size(asked, step.seq, tokens, {"--batch", "--seq", "--tokens-per-step"});
  const Fits fits = [&](StepSettings tried, int64_t batch) {
    tried.batch = batch;
    tried.micro_batches = std::max<int64_t>(tokens / step.seq / batch, group.ranks());
    return group.sum(bytes_for(tried) > usable ? 1 : 0) == 0;
  };
  if (fits(step, asked)) return step;
  if (may_shard && !fits(recomputing_all(step), 1)) {
    notice_once("to fit in memory, the run takes --shard");
    step.shards = group;
  }
  if (!offloads || (!settings.offload && fits(recomputing_all(step), 1))) return step;
  // Those who ask for offloading get it before a smaller micro-batch, which rounds differently.
  return offloaded(step, config, group.ranks(), settings.offload ? asked : 1, asked, fits);
}

int64_t host_bytes(const Compute& compute, const Config& config, const StepSettings& step) {
  int64_t bytes = 0;
  std::ignore = plan_bytes(compute, [&](Executor& executor) {
    const TrainingState state(compute, executor, config, step);
    bytes = executor.host_bytes();
  });
  return bytes;
}

void check_host_memory(const Compute& compute, const Config& config, const StepSettings& step,
                       const distributed::ProcessGroup& group) {
  const std::vector<std::string_view> names = step.offload.names();
  if (names.empty()) return;
  const int64_t needed = host_bytes(compute, config, step) * group.local_ranks();
  group.all_or_throw([&] {
    if (const int64_t free = usable_host_memory(*compute.backend); needed > free) {
      reject(
          "offloading this run's {} needs {} of host memory, and {} is free; use a smaller model "
          "or {}",
          fmt::join(names, ", "), format_bytes(needed), format_bytes(free),
          config.lora ? "--quantize nf4" : "--lora");
    }
  });
}

}  // namespace kiln
