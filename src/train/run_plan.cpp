#include "train/run_plan.h"

#include <fmt/chrono.h>

#include <algorithm>

#include "data/input.h"
#include "infer/evaluate.h"
#include "infer/generate.h"
#include "infer/hellaswag.h"
#include "system/log.h"
#include "system/progress_counter.h"

#include "train/progress.h"
#include "train/step_size.h"

namespace kiln {
namespace {

RunDirectory open_directory(const TrainSettings& settings, const distributed::ProcessGroup& group) {
  validate(settings);
  return {settings.out.empty()
              ? fmt::format("runs/{:%Y%m%d-%H%M%S}", fmt::localtime(std::time(nullptr)))
              : settings.out,
          settings.resume,
          group.is_root() ? RunDirectory::Access::kWrite : RunDirectory::Access::kRead};
}

TrainSettings resumed_settings(const TrainSettings& requested,
                               const RunDirectory::Resumed& resumed) {
  // The checkpoint has the model and its tokenizer, wherever they once came from.
  StoredFlags stored = resumed.settings.flags;
  stored["--model"] = {to_string(resumed.snapshot.config())};
  stored.erase("--tokenizer");
  TrainSettings settings = merged_with(requested, stored);
  if (settings.compute.tuning.empty()) {
    settings.compute.tuning = resumed.folder.parent_path() / kTuningName;
    settings.compute.tuning_is_optional = true;
  }
  return settings;
}

/// Merges in the resumed run's settings, and checks that all ranks arrive at the same ones.
TrainSettings agreed_settings(const TrainSettings& requested, const RunDirectory& directory,
                              const distributed::ProcessGroup& group) {
  group.require_same({{"the checkpoint to resume", directory.checkpoint_identity()}});
  const auto& resumed = directory.resumed();
  TrainSettings settings = resumed ? resumed_settings(requested, *resumed) : requested;
  require_same_settings(settings, group);
  if (settings.data.empty()) reject("--data is required (see --help)");
  return settings;
}

/// The default follows the batch that was asked for, and not the one that fits, so that the
/// validation set does not depend on the device or on the number of ranks.
int64_t validation_tokens(const TrainSettings& settings, int64_t seq) {
  constexpr int64_t kBatches = 20;
  constexpr int64_t kRowsForAuto = 16;
  return settings.val_tokens.value_or(kBatches * settings.batch.value_or(kRowsForAuto) * seq);
}

/// By default a run is one epoch. Fine-tuning takes up to three, to get near 1000 steps.
Schedule schedule_for(const TrainSettings& settings, int64_t steps_per_epoch, bool fine_tuning) {
  constexpr int64_t kEnoughFineTuningSteps = 1000;
  const int64_t steps = settings.steps.value_or(
      fine_tuning ? std::clamp(kEnoughFineTuningSteps, steps_per_epoch, 3 * steps_per_epoch)
                  : steps_per_epoch);
  return {settings.schedule, settings.lr.value_or(fine_tuning ? 5e-5 : 6e-4),
          settings.final_lr_fraction, settings.warmup.value_or(steps / 20), steps};
}

RunSettings stored_settings(const RunPlan& plan) {
  StoredFlags flags = to_stored(plan.settings);
  // A resumed run keeps the record of the model that it started from.
  const auto& resumed = plan.directory.resumed();
  if (resumed && resumed->settings.flags.contains("--model"))
    flags["--model"] = resumed->settings.flags.at("--model");
  const Compute& compute = plan.compute;
  return {std::move(flags),
          {{"model shape", to_string(plan.model.config())},
           {"data", plan.data.identity},
           {"device", fmt::format("{}{} in {}", ranks_of(compute), compute.backend->info().name,
                                  compute.precision())}}};
}

}  // namespace

distributed::Launch launch_for(const TrainSettings& settings) {
  validate(settings);
  distributed::Launch launch = distributed::launch_from_environment();
  if (settings.gpus && launch.ranks > 1)
    reject("--gpus starts ranks itself, and this process is already one of {}", launch.ranks);
  if (settings.gpus) {
    launch = {.way = distributed::Launch::Way::kFork,
              .ranks = static_cast<int>(*settings.gpus),
              .shares_output = true};
  }
  launch.timeout = settings.rank_timeout;
  for (const std::vector<std::string>* paths : {&settings.data, &settings.val}) {
    if (launch.ranks > 1 && std::count(paths->begin(), paths->end(), kStdin) > 0)
      reject("{} ranks cannot all read standard input; put the data in a file", launch.ranks);
  }
  return launch;
}

RunPlan::RunPlan(const TrainSettings& requested, distributed::ProcessGroup process_group)
    : group(std::move(process_group)),
      directory(open_directory(requested, group)),
      settings(agreed_settings(requested, directory, group)),
      model(settings.model),
      data(open_run_data(settings, model, directory.resumed())) {
  const bool fine_tuning = !model.is_fresh();
  group.require_same({{"the model's shape", to_string(model.config())},
                      {"whether --model is trained", fine_tuning ? "yes" : "no"}});
  require_same_data(data, group);
  model.fetch();
  compute = settings.compute.open(group);

  // Each default that is worked out goes back into `settings`, so that a resumed run keeps it.
  settings.seq = data.seq;
  settings.val_tokens = limit_validation(data, validation_tokens(settings, data.seq));
  if (settings.optimizer == OptimizerChoice::kMuon && !settings.muon_lr_factor)
    settings.muon_lr_factor = fine_tuning ? 1 : 8;
  sample_tokens = settings.sample_tokens.value_or(data.tokenizer.is_bytes() ? 256 : 64);

  step = fit_step(
      settings, model.config(), compute,
      [this](const StepSettings& sizes) { return device_bytes(sizes); }, group);
  settings.tokens_per_step = step.tokens();
  if (step.micro_batches % compute.ranks() != 0) {
    notice_once(fmt::format("{} ranks do not divide a step's {} micro-batches, so some will wait",
                            compute.ranks(), step.micro_batches));
  }

  schedule = schedule_for(settings, ceil_div(data.train.size() - 1, step.tokens()), fine_tuning);
  settings.steps = schedule.steps;
  settings.lr = schedule.peak;
  settings.warmup = schedule.warmup;
  val_every = settings.val_every.value_or(
      fine_tuning ? std::min<int64_t>(250, ceil_div(schedule.steps, 10)) : 250);
  settings.val_every = val_every;

  stored = stored_settings(*this);
  directory.check_continues(stored);
}

OtherWork RunPlan::other_work(const StepSettings& sizes) const {
  return [this, sizes](Executor& executor, const Weights& weights) {
    std::ignore = evaluate(executor, weights, data.validation, sizes.batch, sizes.seq, group);
    std::ignore = score_hellaswag(executor, weights, data.hellaswag, group);
    if (sample_tokens > 0) std::ignore = sample(executor, weights);
  };
}

int64_t RunPlan::device_bytes(const StepSettings& sizes) const {
  return training_bytes(compute, model.config(), sizes, other_work(sizes));
}

std::string RunPlan::sample(Executor& executor, const Weights& weights) const {
  constexpr int64_t kPromptTokens = 8;
  constexpr Sampling kSampling{0.7F};
  const Tokenizer& tokenizer = data.tokenizer;
  std::vector<int32_t> prompt(std::min(kPromptTokens, data.validation.size()));
  data.validation.read(0, prompt);
  const Generation generation =
      generate(executor, weights, prompt,
               {sample_tokens, data.seq, std::min(tokenizer.vocab(), weights.config().vocab),
                kSampling, seeded_draws(settings.seed)},
               [](int64_t, auto) { note_progress(); });
  if (executor.dry()) return {};
  TextDecoder decoder(tokenizer);
  std::string text = decoder.push(prompt);
  text += decoder.push(generation.samples[0]);
  return text + decoder.finish();
}

}  // namespace kiln
