#include "train/engine.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/host_tensor.h"

namespace kiln {
namespace {

/// The first micro-batch overwrites gradients and the second adds to them. Later ones are alike.
int64_t distinct_micro_batches(const StepSettings& settings) {
  return std::min<int64_t>(settings.micro_batches, 2);
}

Skip skip_of(const StepResult& result, float admitted, const OutlierLimits& limits) {
  if (std::isfinite(admitted)) return Skip::kNo;
  if (std::isnan(result.loss_z)) return Skip::kNotFinite;
  return limits.loss > 0 && result.loss_z > limits.loss ? Skip::kLossOutlier : Skip::kNormOutlier;
}

}  // namespace

int64_t training_bytes(const Compute& compute, const Config& config, const StepSettings& settings,
                       const OtherWork& other) {
  return plan_bytes(compute, [&](Ops& op) {
    const TrainingState state(op, config, compute.dtype, settings);
    state.accumulate_gradients(op, distinct_micro_batches(settings));
    state.update(op);
    if (other) other(op, state.weights);
  });
}

Engine::Engine(const Compute& compute, const Weights& initial, const StepSettings& settings,
               const OtherWork& other)
    : workspace_(compute, training_bytes(compute, initial.config, settings, other)),
      backend_(*compute.backend),
      state_(ops(), initial.config, compute.dtype, settings) {
  backend_.upload(initial.flat, state_.master);
  backend_.upload(decay_flags(initial), state_.decays);
  if (compute.dtype != DType::kF32) ops().run(Convert{state_.master, state_.weights.flat});
  // No kernel writes the gaps between gradients, so this once is enough.
  for (const Tensor& tensor : {state_.grads.flat, state_.m, state_.v, state_.windows, state_.seen})
    backend_.fill_bytes(tensor, 0);
  for (Slot& slot : slots_) {
    slot.rows = backend_.allocate_staging(state_.rows.shape(), DType::kI32);
    slot.losses = backend_.allocate_staging(state_.losses.shape(), DType::kF32);
    slot.verdict = backend_.allocate_staging(state_.verdict.shape(), DType::kF32);
    slot.done = backend_.make_event();
  }
}

void Engine::prepare() {
  backend_.tune(
      [this] { state_.accumulate_gradients(ops(), distinct_micro_batches(state_.settings)); });
  const auto step = [this] {
    state_.accumulate_gradients(ops(), state_.settings.micro_batches);
    state_.update(ops());
  };
  step_ = state_.settings.graph ? backend_.record(step) : step;
}

void Engine::submit(const Tensor& rows, float learning_rate, bool after_pause) {
  Slot& slot = slot_of(queued_);
  convert_on_host(rows, slot.rows);
  backend_.copy(slot.rows, state_.rows);
  state_.clock.step = queued_;
  state_.clock.learning_rate = slot.learning_rate = learning_rate;
  if (!step_) prepare();
  if (after_pause) slot_of(queued_ - 1).done->record(Lane::kMain);
  step_();
  backend_.copy(state_.losses, slot.losses);
  backend_.copy(state_.verdict, slot.verdict);
  slot.done->record(Lane::kMain);
  ++queued_;
}

StepResult Engine::collect(int64_t step) {
  const Slot& slot = slot_of(step);
  slot.done->wait();
  const std::span<float> losses = elements<float>(slot.losses);
  const std::span<float> verdict = elements<float>(slot.verdict);
  StepResult result{
      step + 1,
      std::accumulate(losses.begin(), losses.end(), 0.0) / static_cast<double>(losses.size()),
      verdict[0],
      slot.learning_rate,
      slot.done->milliseconds_since(*slot_of(step - 1).done),
      verdict[1],
      verdict[2]};
  result.skip = skip_of(result, verdict[3], state_.settings.outliers);
  return result;
}

void Engine::run(int64_t steps, const std::function<Tensor(int64_t)>& rows_of,
                 const Schedule& schedule, const std::function<void(const StepResult&)>& report,
                 const std::function<bool()>& stop) {
  // The CPU has finished a step when `submit` returns, so there it is reported at once.
  const int64_t lookahead = backend_.info().is_gpu ? 1 : 0;
  const int64_t first = queued_;
  int64_t reported = first;
  std::exception_ptr bad_rows;
  while (queued_ < steps && !(stop && stop())) {
    Tensor rows;
    try {
      rows = rows_of(queued_);
    } catch (...) {
      bad_rows = std::current_exception();
      break;
    }
    submit(rows, schedule.rate(queued_), queued_ == first);
    if (queued_ - reported > lookahead) report(collect(reported++));
  }
  while (reported < queued_) report(collect(reported++));
  if (bad_rows) std::rethrow_exception(bad_rows);
}

Snapshot Engine::snapshot() {
  const auto part = [this](Snapshot::Part which) -> Weights {
    const Tensor& device = tensor_of(which);
    const Tensor host = host_tensor(device.shape(), device.dtype());
    backend_.copy(device, host);
    backend_.synchronize();
    return {state_.weights.config, host};
  };
  const Tensor windows = backend_.download(state_.windows);
  return {state_.weights.config,
          queued_,
          state_.weights.flat.dtype() != DType::kF32,
          part,
          {windows.as<float>(), windows.as<float>() + windows.size()},
          *backend_.download(state_.seen).as<int32_t>()};
}

void Engine::restore(const Snapshot& snapshot) {
  using Part = Snapshot::Part;
  for (const Part part : snapshot.parts()) {
    if (part == Part::kMaster || (part == Part::kRounded && tensor_of(part).dtype() == DType::kF32))
      continue;
    backend_.upload(snapshot.part(part).flat, tensor_of(part));
  }
  queued_ = snapshot.steps;
  if (snapshot.windows.empty()) return;
  std::vector<float> windows = snapshot.windows;
  int32_t seen = snapshot.seen;
  backend_.upload({windows.data(), {std::ssize(windows)}, DType::kF32}, state_.windows);
  backend_.upload({&seen, {1}, DType::kI32}, state_.seen);
}

const Tensor& Engine::tensor_of(Snapshot::Part part) const {
  const std::array tensors{&state_.master, &state_.m, &state_.v, &state_.weights.flat};
  return *tensors.at(static_cast<std::size_t>(part));
}

Weights Engine::download_weights() {
  return {state_.weights.config, backend_.download(state_.master)};
}

}  // namespace kiln
