#include "train/engine.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "core/host_tensor.h"

namespace kiln {
namespace {

using Part = Snapshot::Part;

Skip skip_of(const StepResult& result, float admitted, const OutlierLimits& limits) {
  if (std::isfinite(admitted)) return Skip::kNo;
  if (std::isnan(result.loss_z)) return Skip::kNotFinite;
  return limits.loss > 0 && result.loss_z > limits.loss ? Skip::kLossOutlier : Skip::kNormOutlier;
}

}  // namespace

int64_t training_bytes(const Compute& compute, const Config& config, const StepSettings& settings,
                       const OtherWork& other) {
  return plan_bytes(compute, [&](Ops& op) {
    const TrainingState state(compute, op, config, settings);
    state.step(op);
    std::ignore = state.shards.download(op, state.master, true);
    if (other) other(op, state.weights);
  });
}

Engine::Engine(const Compute& compute, const Weights& initial, const StepSettings& settings,
               const OtherWork& other)
    : workspace_(compute, training_bytes(compute, initial.config, settings, other)),
      backend_(*compute.backend),
      state_(compute, ops(), initial.config, settings) {
  // No kernel writes the gaps between gradients, so this once is enough.
  for (const Tensor& tensor : {state_.grads.flat, state_.own_grads, state_.master, state_.m,
                               state_.v, state_.decays, state_.windows, state_.seen})
    backend_.fill_bytes(tensor, 0);
  if (state_.fp8) backend_.fill_bytes(state_.fp8.scales, 0);
  state_.shards.upload(backend_, initial.flat, state_.master);
  state_.shards.upload(backend_, decay_flags(initial), state_.decays, kParameterGranule);
  if (state_.rounded) ops().run(Convert{state_.master, state_.rounded});
  state_.publish(ops());
  for (Slot& slot : slots_) {
    slot.rows = backend_.allocate_staging(state_.rows.shape(), DType::kI32);
    slot.losses = backend_.allocate_staging(state_.losses.shape(), DType::kF32);
    slot.verdict = backend_.allocate_staging(state_.verdict.shape(), DType::kF32);
    slot.done = backend_.make_event();
  }
}

void Engine::prepare() {
  const auto find_scales = [this] {
    if (state_.fp8 && !std::exchange(has_scales_, true)) state_.calibrate(ops());
  };
  // Matmuls are timed on real values, and the scales come from the matmuls that the run will use.
  backend_.tune([&] {
    find_scales();
    state_.rehearse(ops());
  });
  find_scales();  // For a back end that has nothing to tune.
  const auto step = [this] { state_.step(ops()); };
  step_ = state_.settings.graph ? backend_.record(step) : step;
}

void Engine::submit(const Tensor& rows, float learning_rate, bool after_pause) {
  Slot& slot = slot_of(queued_);
  convert_on_host(rows, slot.rows);
  backend_.copy(slot.rows, state_.rows);
  state_.clock.step = queued_;
  state_.clock.learning_rate = slot.learning_rate = learning_rate;
  if (!step_) prepare();
  if (after_pause) slot_of(queued_ - 1).done->record(Stream::kMain);
  step_();
  backend_.copy(state_.losses, slot.losses);
  backend_.copy(state_.verdict, slot.verdict);
  slot.done->record(Stream::kMain);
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
  const Config& config = state_.weights.config;
  const auto fetch = [this](Part which) {
    return state_.shards.download(ops(), tensor_of(which),
                                  which != Part::kExpAvgSq || !state_.settings.muon);
  };
  const Tensor windows = backend_.download(state_.windows);
  Snapshot snapshot{config,
                    queued_,
                    static_cast<bool>(state_.rounded),
                    [=](Part which) { return Weights(config, fetch(which)); },
                    {windows.as<float>(), windows.as<float>() + windows.size()},
                    *backend_.download(state_.seen).as<int32_t>()};
  if (has_scales_) {
    const Tensor scales = backend_.download(state_.fp8.scales);
    for (const Fp8Scale& scale :
         std::span(static_cast<const Fp8Scale*>(scales.data()), scales.rows()))
      snapshot.peaks.push_back(scale.peak);
  }
  if (state_.shards.alone()) return snapshot;
  std::map<Part, Tensor> parts;
  for (const Part which : snapshot.parts()) parts[which] = fetch(which);
  snapshot.part = nullptr;
  if (parts[Part::kMaster])
    snapshot.part = [=](Part which) { return Weights(config, parts.at(which)); };
  return snapshot;
}

void Engine::restore(const Snapshot& snapshot) {
  for (const Part part : snapshot.parts()) {
    if (part != Part::kMaster && tensor_of(part))
      state_.shards.upload(backend_, snapshot.part(part).flat, tensor_of(part));
  }
  state_.publish(ops());
  queued_ = snapshot.steps;
  const auto upload = [&](std::vector<float> values, const Tensor& to) {
    backend_.upload({values.data(), {std::ssize(values)}, DType::kF32}, to);
  };
  if (state_.fp8 && !snapshot.peaks.empty()) {
    upload(snapshot.peaks, state_.fp8.seen);
    ops().run(Fp8Rescale{state_.fp8.seen, state_.fp8.scales});
    has_scales_ = true;
  }
  if (snapshot.windows.empty()) return;
  upload(snapshot.windows, state_.windows);
  int32_t seen = snapshot.seen;
  backend_.upload({&seen, {1}, DType::kI32}, state_.seen);
}

const Tensor& Engine::tensor_of(Part part) const {
  const std::array tensors{&state_.master, &state_.m, &state_.v, &state_.rounded};
  return *tensors.at(static_cast<std::size_t>(part));
}

}  // namespace kiln
