#include "lab/step_bench.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "core/statistics.h"
#include "data/loader.h"
#include "ops/adapter.h"
#include "ops/matmul.h"

#include "train/loop/trainer.h"

namespace kiln::lab {
namespace {

/// Matmuls of different sizes get a line each.
std::string label_of(const Op& any) {
  Tensor weight;
  if (const auto* op = any.get_if<Matmul>()) weight = op->weight;
  if (const auto* op = any.get_if<MatmulInputGrad>()) weight = op->weight;
  if (const auto* op = any.get_if<MatmulWeightGrad>()) weight = op->dweight;
  if (const auto* op = any.get_if<AdaptedMatmul>()) weight = op->weight;
  if (const auto* op = any.get_if<Fp8AdaptedMatmul>()) weight = op->product.b;
  if (const auto* op = any.get_if<AdapterForward>()) weight = op->a;
  if (const auto* op = any.get_if<AdapterBackward>()) weight = op->b;
  if (const auto* op = any.get_if<Fp8Cast>()) weight = op->x;
  if (const auto* op = any.get_if<Fp8Matmul>())
    return fmt::format("{} {}x{}x{}", any.name(), op->y.rows(), op->y.cols(), op->product.a.cols());
  return std::string(any.name()) +
         (weight ? fmt::format(" {}x{}", weight.rows(), weight.cols()) : "");
}

class Profiler final : public Observer {
 public:
  enum class Mode : uint8_t { kOff, kCosts, kTimes };

  Profiler(Backend& backend, const Ceilings& ceilings) : backend_(backend), ceilings_(ceilings) {}
  void set_mode(Mode mode) { mode_ = mode; }

  void observe(const Op& op, std::string_view variant, const std::function<void()>& run) override {
    if (mode_ == Mode::kOff) {
      run();
      return;
    }
    OpProfile& profile = profiles_[label_of(op)];
    if (mode_ == Mode::kCosts) {  // Apart from the timed steps, since it waits for the device.
      profile.variant = variant;
      profile.calls += 1;
      profile.floor_milliseconds += ceilings_.floor_milliseconds(cost_of(backend_, op));
      run();
      return;
    }
    const Span& span =
        spans_.emplace_back(Span{&profile, backend_.make_event(), backend_.make_event()});
    span.start->record(Stream::kMain);
    run();
    span.end->record(Stream::kMain);
  }

  std::vector<OpProfile> per_step(int64_t steps) {
    for (const Span& span : spans_) {
      span.profile->milliseconds +=
          span.end->milliseconds_since(*span.start) / static_cast<double>(steps);
    }
    std::vector<OpProfile> sorted;
    for (const auto& [label, profile] : profiles_) sorted.emplace_back(profile).kernel = label;
    std::sort(sorted.begin(), sorted.end(), [](const OpProfile& a, const OpProfile& b) {
      return a.milliseconds > b.milliseconds;
    });
    return sorted;
  }

 private:
  struct Span {
    OpProfile* profile;
    std::unique_ptr<Event> start, end;
  };

  Backend& backend_;
  Ceilings ceilings_;
  Mode mode_ = Mode::kOff;
  std::map<std::string, OpProfile> profiles_;
  std::vector<Span> spans_;
};

class Stepper {
 public:
  Stepper(const Compute& compute, const WeightSource& host, const StepBench& bench)
      : loader_(bench.data, bench.step.rows(), bench.step.seq, bench.step.seed),
        engine_(compute, host, bench.step) {}

  std::vector<StepResult> run(int64_t steps) {
    constexpr Schedule kSchedule{.decay = Decay::kConstant, .peak = 3e-4};
    std::vector<StepResult> results;
    engine_.run(
        engine_.steps_done() + steps,
        [this](int64_t step) { return Batch::of_rows(loader_.rows(step)); }, kSchedule,
        [&](const StepResult& result) { results.push_back(result); });
    return results;
  }

 private:
  Loader loader_;
  Engine engine_;
};

}  // namespace

StepTiming time_steps(const Compute& compute, const WeightSource& host, const StepBench& bench) {
  Stepper stepper(compute, host, bench);
  const std::vector<StepResult> results = stepper.run(bench.warmup + bench.steps);
  std::vector<double> times;
  for (const StepResult& result : results) {
    if (result.step > bench.warmup) times.push_back(result.milliseconds);
  }
  return {median(times), results.back().loss, memory_in_use(compute, host.config, bench.step)};
}

std::vector<OpProfile> profile_steps(Compute compute, const WeightSource& host, StepBench bench,
                                     const Ceilings& ceilings) {
  Profiler profiler(*compute.backend, ceilings);
  compute.options.observer = &profiler;
  bench.step.graph = false;
  Stepper stepper(compute, host, bench);
  stepper.run(std::max<int64_t>(bench.warmup, 1));
  profiler.set_mode(Profiler::Mode::kCosts);
  stepper.run(1);
  profiler.set_mode(Profiler::Mode::kTimes);
  stepper.run(bench.steps);
  return profiler.per_step(bench.steps);
}

}  // namespace kiln::lab
