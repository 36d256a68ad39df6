#include "train/loop/step.h"

#include <functional>
#include <utility>

#include "core/check.h"
#include "model/expert_load.h"
#include "model/kept_casts.h"
#include "optim/streamed_store.h"

namespace kiln {
namespace {

/// What is left of an FP8 scale's amax history after a step. It halves in 14 steps.
constexpr float kHistoryKept = 0.95F;

ParameterTable as_placed(const ParameterTable& table, const StepSettings& settings) {
  return settings.streams_weights()
             ? with_blocks_in_slots(table, slot_granule(settings.shards.ranks()))
             : table;
}

bool updates_late(const ParameterTable& table, const StepSettings& settings) {
  // A step whose sizes vary is made of parts, and each new part first runs by itself.
  return settings.offload.weights && settings.offload.late_update && !table.config.lora &&
         !settings.muon && !settings.objective->shares_prefixes();
}

/// Those who quantise, recompute or stream are short of memory.
bool keeps_casts(const Config& config, const StepSettings& settings) {
  return config.lora.quantization == Quantization::kNone &&
         settings.recompute == Recompute::kNone && !settings.streams_weights();
}

OptimizerSettings optimizer_settings(const ParameterTable& table, const StepSettings& settings) {
  const bool has_slots = settings.streams_weights() && !table.config.lora;
  return {settings.adamw,
          settings.muon,
          settings.fp32_norms,
          settings.optimizer_state,
          settings.rate_factors,
          has_slots ? as_placed(table, settings).trainable.size() : 0,
          settings.offload.optimizer,
          updates_late(table, settings)};
}

Weights weights_of(const Optimizer& optimizer, const Compute& compute, const Executor& executor,
                   const ParameterTable& placed, const StepSettings& settings, LateUpdate* late) {
  Weights::Buffers buffers =
      Weights::Buffers::allocate(executor, placed, compute.dtype, compute.fp8);
  buffers.trainable = optimizer.weights();
  buffers.set_grads(executor, placed.config, optimizer.grads());
  if (settings.streams_weights())
    buffers.store =
        streamed_store(compute, executor, settings.shards, placed, buffers, optimizer, late);
  Weights weights(placed, buffers);
  if (keeps_casts(placed.config, settings)) allocate_kept_casts(executor, weights);
  return weights;
}

/// A bf16 gradient is rounded once. A sum over micro-batches would be rounded each time, so it is
/// as wide as the optimizer's state.
DType gradient_dtype(const Compute& compute, const StepSettings& settings) {
  return settings.micro_batches > compute.ranks() ? settings.optimizer_state : compute.dtype;
}

/// `count` floats of a StepStats on the device, from the member at `offset`.
Tensor stat(const Tensor& stats, std::size_t offset, int64_t count = 1) {
  return stats.view(static_cast<int64_t>(offset), {count}, DType::kF32);
}

}  // namespace

std::vector<std::string_view> Offload::names() const {
  std::vector<std::string_view> all;
  if (activations) all.emplace_back("activations");
  if (optimizer) all.emplace_back("optimizer");
  if (weights) all.emplace_back("weights");
  return all;
}

TrainingState::TrainingState(const Compute& compute, const Executor& executor, const Config& config,
                             StepSettings step_settings)
    : settings(std::move(step_settings)),
      table(config, settings.trains),
      clock{settings.seed},
      own_batches(share_of(settings.micro_batches, compute.rank(), compute.ranks())),
      optimizer(compute, executor, table, gradient_dtype(compute, settings),
                optimizer_settings(table, settings)),
      late_update(updates_late(table, settings)
                      ? std::make_unique<LateUpdate>(executor, optimizer, config.layers)
                      : nullptr),
      weights(weights_of(optimizer, compute, executor, as_placed(table, settings), settings,
                         late_update.get())),
      windows(executor.allocate({2, kOutlierWindow}, DType::kF32)),
      window_count(executor.allocate({1}, DType::kI32)),
      stats(executor.allocate({sizeof(StepStats) / sizeof(float)}, DType::kF32)),
      input(executor.allocate(Batch::planes_shape(settings.rows(), settings.seq, settings.packed,
                                                  settings.objective->takes_pairs()),
                              DType::kI32)),
      losses(executor.allocate({settings.rows(), settings.seq}, DType::kF32)) {
  if (settings.micro_batches < compute.ranks())
    fail("a step has {} micro-batches for {} ranks", settings.micro_batches, compute.ranks());
  for (int rank = 0; rank < compute.ranks(); ++rank)
    rank_batches.push_back(share_of(settings.micro_batches, rank, compute.ranks()).count);
  const auto own_part = [&](const Tensor& whole, int64_t rows) {
    return compute.ranks() == 1 ? whole
                                : executor.allocate(whole.shape().with(0, rows), DType::kF32);
  };
  own_losses = own_part(losses, own_batches.count * settings.batch);
  if (const Shape load = expert_load_shape(table.config); load.rank() > 0) {
    expert_loads =
        executor.allocate({settings.micro_batches, load[0], load[1], load[2]}, DType::kF32);
    own_expert_loads = own_part(expert_loads, own_batches.count);
  }
  if (settings.offload.activations)
    stash.emplace(executor, config.layers, settings.batch * settings.seq * config.channels,
                  compute.dtype);
  if (varies())
    part = executor.allocate({input.shape()[0] + kSharingPlanes, settings.batch, settings.seq},
                             DType::kI32);
  if (auto loaded = settings.objective->loaded(executor)) settings.objective = std::move(loaded);
}

void TrainingState::all_gather(const Executor& executor, const Tensor& own,
                               const Tensor& whole) const {
  if (!whole) return;
  Counts counts = rank_batches;
  for (int64_t& count : counts) count *= whole.size() / settings.micro_batches;
  optimizer.partition().all_gather(executor, own.flat(), whole.flat(), counts);
}

Batch TrainingState::micro_batch(int64_t index) const {
  return Batch::of_planes(input).slice((own_batches.first + index) * settings.batch,
                                       settings.batch);
}

template <class Function>
void TrainingState::run_micro_batch(Executor& executor, const Batch& batch, int64_t index,
                                    bool accumulate, const Function& compute,
                                    const RegionListener& on_complete) const {
  // Each micro-batch has a balancing loss of its own, and the step takes their mean.
  const double balance_weight = settings.balance_weight.value_or(weights.config().balance_weight) /
                                static_cast<double>(settings.micro_batches);
  const Pass pass{.accumulate = accumulate,
                  .dropout = settings.dropout,
                  .clock = &clock,
                  .micro_batch = own_batches.first + index,
                  .balance_weight = static_cast<float>(balance_weight),
                  .expert_load = expert_loads ? own_expert_loads.slice(index, 1).reshape(
                                                    expert_load_shape(weights.config()))
                                              : Tensor()};
  compute(executor, weights, batch, own_losses.slice(index * settings.batch, settings.batch),
          GradientSettings{pass, settings.recompute, on_complete,
                           std::bind_front(&Objective::backward, settings.objective),
                           stash ? &*stash : nullptr});
}

void TrainingState::advance(Executor& executor, const Batch& batch, int64_t index, bool first,
                            bool last) const {
  if (first) executor.fill_bytes(weights.buffers.fp8.amax, 0);
  const RegionListener reduce = [&](int64_t region) { optimizer.start_reducing(executor, region); };
  run_micro_batch(executor, batch, index, !first, compute_gradients,
                  last ? reduce : RegionListener());
  if (last) update(executor);
}

void TrainingState::step(Executor& executor) const {
  // The first micro-batch overwrites gradients and the second adds to them. Later ones are alike.
  const int64_t count =
      executor.dry() ? std::min<int64_t>(own_batches.count, 2) : own_batches.count;
  const bool follows = settings.is_sharded() && own_batches.count < rank_batches[0];
  if (late_update) late_update->begin_pass();
  for (int64_t index = 0; index < count; ++index)
    advance(executor, micro_batch(index), index, index == 0, index + 1 == count && !follows);
  if (!follows) return;
  follow_gradients(executor, weights,
                   [&](int64_t region) { optimizer.start_reducing(executor, region); });
  update(executor);
}

void TrainingState::run_part(Executor& executor, const Batch& batch, bool first, bool last) const {
  advance(executor, batch, 0, first, last);
}

void TrainingState::update(Executor& executor) const {
  const Fp8State& fp8 = weights.buffers.fp8;
  const ZeroPartition& partition = optimizer.partition();
  const Tensor norm = stat(stats, offsetof(StepStats, grad_norm));
  const Tensor checked_norm = stat(stats, offsetof(StepStats, checked_norm));
  optimizer.finish_reducing(executor, norm);
  all_gather(executor, own_losses, losses);
  all_gather(executor, own_expert_loads, expert_loads);
  executor.run(OutlierCheck{.losses = losses,
                            .loss_weights = Batch::of_planes(input).loss_weights,
                            .norm = norm,
                            .windows = windows,
                            .count = window_count,
                            .z = stat(stats, offsetof(StepStats, loss_z), 2),
                            .checked_norm = checked_norm,
                            .limits = settings.outliers});
  optimizer.update(executor, checked_norm, clock);
  if (late_update) executor.copy(checked_norm, late_update->norm());
  publish_weights(executor);
  if (fp8) executor.run(Fp8Rescale{partition.stack(executor, fp8.amax), fp8.scales, kHistoryKept});
}

void TrainingState::publish_weights(Executor& executor) const {
  optimizer.all_gather_weights(executor);
  weights.refresh(executor);
}

void TrainingState::warm_up(Executor& executor) const {
  const int64_t passes =
      std::min<int64_t>(settings.is_sharded() ? rank_batches[0] : own_batches.count, 2);
  for (int64_t pass = 0; pass < passes && !varies(); ++pass) {
    const int64_t index = std::min(pass, own_batches.count - 1);
    run_micro_batch(executor, micro_batch(index), index, pass > 0, compute_gradients);
  }
  const Tensor not_a_number = stat(stats, offsetof(StepStats, checked_norm));
  executor.fill_bytes(not_a_number, 0xff);
  optimizer.run_muon(executor, not_a_number, clock);
}

void TrainingState::calibrate(Executor& executor) const {
  const Fp8State& fp8 = weights.buffers.fp8;
  run_micro_batch(executor, micro_batch(0), 0, false, calibrate_fp8);
  executor.run(Fp8Rescale{optimizer.partition().stack(executor, fp8.amax), fp8.scales});
}

}  // namespace kiln
