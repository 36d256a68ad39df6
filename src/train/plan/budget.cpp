#include "train/plan/budget.h"

#include <cmath>

#include "core/parse.h"
#include "core/statistics.h"
#include "model/presets.h"
#include "system/log.h"
#include "train/plan/eval_work.h"
#include "train/plan/preset_defaults.h"
#include "train/plan/run_task.h"
#include "train/plan/step_settings.h"
#include "train/task/dataset_batches.h"

namespace kiln {
namespace {

constexpr double kMillisecondsPerMinute = 60'000;

int64_t tokens_per_epoch(const Dataset& data) {
  return data.examples ? data.examples->rows * data.seq : data.train.size() - 1;
}

void fit_the_step(RunPlan& plan) {
  plan.step = fit_step(
      plan.settings, plan.model.config(), plan.compute,
      [&](const StepSettings& sizes) { return device_bytes(plan, sizes); }, plan.group,
      plan.data.examples.has_value(), objective_of(plan));
  // Each token of a sample would bring all the weights over the link.
  if (plan.step.offload.weights && !plan.settings.sample_tokens) plan.sample_tokens = 0;
  const std::optional<ExampleSets>& examples = plan.data.examples;
  plan.steps_per_epoch = examples && plan.settings.examples.reads_problems()
                             ? ceil_div(examples->train.size(), plan.settings.grpo.prompts)
                             : ceil_div(tokens_per_epoch(plan.data), plan.step.tokens());
}

/// Returns the slowest rank's median time for a step. The rows are the run's own, since the lengths
/// of documents change the time. The weights are fresh, so that none need be loaded.
double timed_step_milliseconds(const RunPlan& plan) {
  constexpr double kEnoughMilliseconds = 1000;
  constexpr double kMostSteps = 30;
  notice_once("timing a few steps, to fit the run into --minutes");
  Engine engine(plan.compute, fresh_weights(plan.model.config(), 0), plan.step);
  std::unique_ptr<BatchSource> batches = open_task(
      plan, engine,
      [](const Examples&, int64_t count, const auto&) { return std::vector<float>(count); });
  if (!batches) batches = batches_of(plan.data, engine.state().batch_share());
  const auto time = [&](int64_t steps) {
    std::vector<double> times;
    engine.run(
        engine.steps_done() + steps,
        [&](int64_t step) { return batches->joined(batches->batch(step)); },
        {.decay = Decay::kConstant},
        [&](const StepResult& result) { times.push_back(result.milliseconds); });
    return std::ranges::max(plan.group.gather(median(times)));
  };
  // The first step is slower than the rest, so it only says how many to time.
  return time(std::llround(std::clamp(kEnoughMilliseconds / time(1), 1.0, kMostSteps)));
}

/// A resumed run keeps its first timing, so that the same --minutes give the same steps.
std::optional<double> stored_step_milliseconds(const RunDirectory& directory) {
  if (!directory.resumed()) return std::nullopt;
  const auto& facts = directory.resumed()->settings.facts;
  const auto found = facts.find(kStepTimeFact);
  if (found == facts.end()) return std::nullopt;
  const double milliseconds = parse_exactly<double>(found->second).value_or(0);
  if (!std::isnormal(milliseconds) || milliseconds < 0)
    reject("cannot resume {}: its \"{}\" is not a time", directory.path().string(), kStepTimeFact);
  return milliseconds;
}

double flops_per_token(const Config& config, const Dataset& data) {
  return config.training_flops_per_token(data.seq);
}

/// Starts from the settings that were `asked`, and fits a preset's step to its length.
void size_preset(RunPlan& plan, const TrainSettings& asked,
                 const std::function<double(const Config&)>& tokens_for) {
  // Passes beyond the useful ones earn neither a larger model nor a larger step.
  const auto useful_for = [&](const Config& config) {
    return useful_tokens(tokens_for(config), tokens_per_epoch(plan.data));
  };
  plan.settings = asked;
  if (leaves_size_open(asked)) {
    const int64_t vocab = plan.model.config().vocab;
    const int64_t depth = depth_for_budget(vocab, useful_for);
    plan.model = ModelSource::of_k_preset(depth, vocab);
    plan.settings.model = k_preset_name(depth);
  }
  const Config& config = plan.model.config();
  plan.settings = with_sized_defaults(plan.settings, config, useful_for(config), plan.compute);
  plan.compute.fp8 = plan.settings.compute.precision == PrecisionChoice::kFp8;
  plan.group.require_same({{"the precision", std::string(plan.compute.precision())}});
  fit_the_step(plan);
}

/// The speed depends on the model and the step, which in turn depend on the tokens that there is
/// time for. So this starts with the smallest of both, and corrects them from each timing.
double size_preset_for_minutes(RunPlan& plan, double minutes) {
  constexpr int kMostCorrections = 2;
  const TrainSettings asked = plan.settings;
  size_preset(plan, asked, [](const Config&) { return 1.0; });
  double milliseconds = timed_step_milliseconds(plan);
  for (int i = 0; i < kMostCorrections; ++i) {
    const Config timed = plan.model.config();
    const int64_t timed_tokens = plan.step.tokens();
    const double flops = flops_per_token(timed, plan.data) * static_cast<double>(timed_tokens) *
                         minutes * kMillisecondsPerMinute / milliseconds;
    size_preset(plan, asked,
                [&](const Config& config) { return flops / flops_per_token(config, plan.data); });
    if (plan.model.config() == timed && plan.step.tokens() == timed_tokens) break;
    milliseconds = timed_step_milliseconds(plan);
  }
  return milliseconds;
}

/// For a preset with any length but --minutes.
double preset_tokens(const TrainSettings& settings, const Config& config, const Dataset& data) {
  if (settings.steps) return preset_tokens_in(*settings.steps);
  if (settings.epochs) return *settings.epochs * static_cast<double>(tokens_per_epoch(data));
  return settings.tokens.value_or(default_preset_tokens(config, tokens_per_epoch(data)));
}

/// By default a run is one epoch. Fine-tuning takes up to three, to get near 1000 steps. A budget
/// is rounded down to whole steps.
double exact_steps(const RunPlan& plan) {
  constexpr double kEnoughFineTuningSteps = 1000;
  const TrainSettings& settings = plan.settings;
  const auto epoch = static_cast<double>(plan.steps_per_epoch);
  if (settings.epochs) return std::round(*settings.epochs * epoch);
  if (settings.minutes && plan.step_milliseconds)
    return *settings.minutes * kMillisecondsPerMinute / *plan.step_milliseconds;
  if (settings.tokens || plan.starts_preset) {
    return preset_tokens(settings, plan.model.config(), plan.data) /
           static_cast<double>(plan.step.tokens());
  }
  return plan.model.is_fresh() ? epoch : std::clamp(kEnoughFineTuningSteps, epoch, 3 * epoch);
}

}  // namespace

RunPlan sized(RunPlan plan) {
  const TrainSettings asked = plan.settings;
  plan.step_milliseconds = stored_step_milliseconds(plan.directory);
  if (!plan.starts_preset) {
    fit_the_step(plan);
    if (asked.minutes && !plan.step_milliseconds)
      plan.step_milliseconds = timed_step_milliseconds(plan);
  } else if (asked.minutes) {
    plan.step_milliseconds = size_preset_for_minutes(plan, *asked.minutes);
  } else {
    size_preset(plan, asked,
                [&](const Config& config) { return preset_tokens(asked, config, plan.data); });
  }
  if (!asked.steps) {
    plan.settings.steps = static_cast<int64_t>(
        std::clamp(exact_steps(plan), 1.0, static_cast<double>(kPositive.high)));
  }
  if (plan.starts_preset) {
    plan.settings.weight_decay = preset_weight_decay(plan.settings, plan.model.config());
    plan.step.adamw.weight_decay = plan.settings.weight_decay;
  }
  return plan;
}

}  // namespace kiln
