#include "train/loop/engine.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/check.h"
#include "core/host_tensor.h"
#include "model/expert_load.h"
#include "model/kept_casts.h"

namespace kiln {
namespace {

using Part = Snapshot::Part;

/// The tensors are views of files, which may change or be removed while the run goes on.
OtherParts copy_of(OtherParts parts) {
  for (OtherParts::RawTensor& tensor : parts.tensors) {
    if (!tensor.bytes) continue;
    const Tensor mapped =
        std::exchange(tensor.bytes, host_tensor(tensor.bytes.shape(), DType::kU8));
    std::copy_n(mapped.as<uint8_t>(), mapped.size(), tensor.bytes.as<uint8_t>());
  }
  return parts;
}

Skip skip_of(const StepStats& stats, const OutlierLimits& limits) {
  if (std::isfinite(stats.checked_norm)) return Skip::kNo;
  if (std::isnan(stats.loss_z)) return Skip::kNotFinite;
  return limits.loss > 0 && stats.loss_z > limits.loss ? Skip::kLossOutlier : Skip::kNormOutlier;
}

}  // namespace

int64_t training_bytes(const Compute& compute, const Config& config, const StepSettings& settings,
                       const EvalWork& eval) {
  return plan_bytes(compute, [&](Executor& executor) {
    const TrainingState state(compute, executor, config, settings);
    state.step(executor);
    for (const Parameter& parameter : state.table.parameters) {
      if (parameter.trainable)
        std::ignore = state.optimizer.read(executor, Part::kMaster, parameter, false);
    }
    if (eval) eval(executor, state.weights);
  });
}

Engine::Engine(const Compute& compute, const WeightSource& initial, const StepSettings& settings,
               const EvalWork& eval)
    : workspace_(compute, training_bytes(compute, initial.config, settings, eval)),
      backend_(*compute.backend),
      state_(compute, executor(), initial.config, settings),
      is_root_(compute.rank() == 0),
      hf_config_(initial.hf_config),
      others_(is_root_ && !initial.config.lora ? copy_of(initial.others) : OtherParts()) {
  const Weights& weights = state_.weights;
  weights.clear(executor());
  state_.optimizer.clear(executor());
  for (const Tensor& tensor : {state_.windows, state_.window_count}) backend_.fill_bytes(tensor, 0);
  std::vector<int64_t> last_matrices(initial.config.layers, -1);
  for (const Parameter& parameter : state_.table.parameters) {
    if (parameter.is_block_matrix()) last_matrices[parameter.layer] = parameter.index;
  }
  for (const Parameter& parameter : state_.table.parameters) {
    const Tensor host = initial.read(parameter);
    if (parameter.trainable) {
      state_.optimizer.load(executor(), Part::kMaster, parameter, host);
    } else {
      weights.upload(executor(), weights.table.parameters[parameter.index], host);
      if (weights.buffers.store && parameter.is_block_matrix() &&
          parameter.index == last_matrices[parameter.layer])
        weights.buffers.store->keep(executor(), parameter.layer);
    }
  }
  state_.optimizer.round_to_nearest(executor());
  state_.publish_weights(executor());
  if (state_.varies()) varying_.emplace(executor(), state_);
  for (Slot& slot : slots_) {
    if (varying_) slot.parts = varying_->allocate_staging();
    slot.input = backend_.allocate_staging(state_.input.shape(), DType::kI32);
    slot.losses = backend_.allocate_staging(state_.losses.shape(), DType::kF32);
    slot.stats = backend_.allocate_staging(state_.stats.shape(), DType::kF32);
    if (state_.expert_loads)
      slot.expert_loads = backend_.allocate_staging(state_.expert_loads.shape(), DType::kF32);
    slot.done = backend_.make_event();
  }
  if (settings.is_sharded())
    settings.shards.set_helper([this] { follow_forward(executor(), state_.weights); });
}

Engine::~Engine() { state_.settings.shards.set_helper({}); }

void Engine::prepare() {
  // Matmuls are timed on real values, and the scales come from the matmuls that the run will use.
  const bool needs_scales = state_.weights.buffers.fp8 && !std::exchange(has_scales_, true);
  fill_kept_casts(executor(), state_.weights);
  backend_.tune([&] {
    if (needs_scales) state_.calibrate(executor());
    if (backend_.info().is_gpu) state_.warm_up(executor());
  });
  // Timing repeats a matmul, which spoils an output that it adds to, as those of LoRA's base do.
  if (needs_scales && state_.weights.config().lora) state_.calibrate(executor());
  if (!varying_) std::ignore = next_step();
}

const Replay& Engine::next_step() {
  Replay& replay = steps_.at(state_.late_update && state_.late_update->is_owed() ? 1 : 0);
  const auto step = [this] { state_.step(executor()); };
  if (!replay) replay = state_.settings.graph ? backend_.record(step) : step;
  return replay;
}

void Engine::submit(float learning_rate, bool after_pause) {
  Slot& slot = slot_of(queued_);
  backend_.copy(slot.input, state_.input);
  state_.clock.step = queued_;
  state_.clock.learning_rate = slot.learning_rate = learning_rate;
  if (!std::exchange(is_prepared_, true)) prepare();
  if (after_pause && !varying_) slot_of(queued_ - 1).done->record(Stream::kMain);
  varying_ ? varying_->submit(slot.input, slot.parts) : next_step()();
  if (state_.late_update) state_.late_update->owe(state_.clock);
  backend_.copy(state_.losses, slot.losses);
  backend_.copy(state_.stats, slot.stats);
  executor().copy(state_.expert_loads, slot.expert_loads);
  slot.done->record(Stream::kMain);
  ++queued_;
}

StepResult Engine::collect(int64_t step) {
  const Slot& slot = slot_of(step);
  slot.done->wait();
  const StepStats& stats = *static_cast<const StepStats*>(slot.stats.data());
  StepScore score = state_.settings.objective->score(Batch::of_planes(slot.input), slot.losses);
  if (slot.expert_loads)
    std::ranges::copy(expert_metrics(slot.expert_loads), std::back_inserter(score.metrics));
  return {.step = step + 1,
          .loss = score.loss,
          .grad_norm = stats.grad_norm,
          .learning_rate = slot.learning_rate,
          .milliseconds = slot.done->milliseconds_since(*slot_of(step - 1).done),
          .loss_z = stats.loss_z,
          .norm_z = stats.norm_z,
          .skip = skip_of(stats, state_.settings.outliers),
          .metrics = std::move(score.metrics)};
}

void Engine::run(int64_t steps, const std::function<Batch(int64_t)>& batch_of,
                 const Schedule& schedule, const std::function<void(const StepResult&)>& report,
                 const std::function<bool()>& stop) {
  // The CPU has finished a step when `submit` returns, so there it is reported at once.
  const int64_t lookahead = backend_.info().is_gpu ? 1 : 0;
  const int64_t first = queued_;
  int64_t reported = first;
  std::exception_ptr bad_batch;
  // Making such a step's batch may be most of its work.
  if (varying_) slot_of(queued_ - 1).done->record(Stream::kMain);
  while (queued_ < steps && !(stop && stop())) {
    try {
      const Batch staged = Batch::of_planes(slot_of(queued_).input);
      prepare_batch(batch_of(queued_), state_.weights.config(), staged);
      state_.settings.objective->weigh(staged);
    } catch (...) {
      bad_batch = std::current_exception();
      break;
    }
    submit(schedule.rate(queued_), queued_ == first);
    if (queued_ - reported > lookahead) report(collect(reported++));
  }
  while (reported < queued_) report(collect(reported++));
  if (bad_batch) std::rethrow_exception(bad_batch);
}

Snapshot Engine::snapshot() {
  if (state_.late_update) state_.late_update->settle(executor());
  const auto read = [this](Part part, const Parameter& parameter) {
    if (parameter.trainable) return state_.optimizer.read(executor(), part, parameter, is_root_);
    if (state_.weights.buffers.store && parameter.is_block_matrix())
      fail("{} is frozen in a store, so no snapshot has it", parameter.name());
    return is_root_ ? backend_.download(state_.weights[parameter].value) : Tensor();
  };
  const Tensor windows = backend_.download(state_.windows);
  Snapshot snapshot{.table = state_.table,
                    .steps = queued_,
                    .has_rounded = state_.optimizer.has(Part::kRounded),
                    .read = read,
                    .hf_config = hf_config_,
                    .others = others_,
                    .windows = {windows.as<float>(), windows.as<float>() + windows.size()},
                    .window_count = *backend_.download(state_.window_count).as<int32_t>(),
                    .moment_dtype = state_.optimizer.state_dtype(),
                    .is_sharded = state_.settings.is_sharded() && !state_.table.config.lora};
  if (has_scales_) {
    const Tensor scales = backend_.download(state_.weights.buffers.fp8.scales);
    for (const Fp8Scale& scale :
         std::span(static_cast<const Fp8Scale*>(scales.data()), scales.rows()))
      snapshot.amax_history.push_back(scale.amax_history);
  }
  return snapshot;
}

void Engine::restore(const Snapshot& snapshot) {
  for (const Part part : snapshot.parts()) {
    if (part == Part::kMaster || !state_.optimizer.has(part)) continue;
    const WeightSource stored = snapshot.weights(part);
    for (const Parameter& parameter : state_.table.parameters) {
      if (parameter.trainable)
        state_.optimizer.load(executor(), part, parameter, stored.read(parameter));
    }
  }
  state_.publish_weights(executor());
  queued_ = snapshot.steps;
  const auto upload = [&](std::vector<float> values, const Tensor& to) {
    backend_.upload({values.data(), {std::ssize(values)}, DType::kF32}, to);
  };
  if (const Fp8State& fp8 = state_.weights.buffers.fp8; fp8 && !snapshot.amax_history.empty()) {
    upload(snapshot.amax_history, fp8.amax);
    executor().run(Fp8Rescale{fp8.amax, fp8.scales});
    has_scales_ = true;
  }
  if (snapshot.windows.empty()) return;
  upload(snapshot.windows, state_.windows);
  int32_t count = snapshot.window_count;
  backend_.upload({&count, {1}, DType::kI32}, state_.window_count);
}

}  // namespace kiln
