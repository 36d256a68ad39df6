#include "train/plan/run_plan.h"

#include <algorithm>
#include <ctime>
#include <iomanip>
#include <sstream>

#include "data/input.h"
#include "formats/stored_mask.h"
#include "model/presets.h"
#include "system/log.h"
#include "train/loop/progress.h"
#include "train/plan/budget.h"
#include "train/plan/objective_settings.h"
#include "train/plan/preset_advice.h"
#include "train/plan/preset_defaults.h"
#include "train/plan/resume.h"
#include "train/plan/untrained_tokens.h"
#include "train/task/distill.h"

namespace kiln {
namespace {

std::string folder_named_by_time() {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  return (std::ostringstream() << std::put_time(localtime_r(&now, &local), "runs/%Y%m%d-%H%M%S"))
      .str();
}

RunDirectory open_directory(const TrainSettings& settings, const distributed::ProcessGroup& group) {
  validate(settings);
  return {settings.out.empty() ? folder_named_by_time() : settings.out, settings.resume,
          group.is_root() ? RunDirectory::Access::kWrite : RunDirectory::Access::kRead};
}

/// Merges in the resumed run's settings, and checks that all ranks arrive at the same ones.
TrainSettings agreed_settings(const TrainSettings& requested, const RunDirectory& directory,
                              const distributed::ProcessGroup& group) {
  group.require_same({{"the checkpoint to resume", directory.checkpoint_identity()}});
  TrainSettings settings = resumed_settings(requested, directory, group);
  require_same_settings(settings, group);
  validate(settings.lora);
  if (settings.data.empty()) reject("--data is required (see --help)");
  return settings;
}

ModelSource open_model(const TrainSettings& settings, const RunDirectory& directory) {
  if (settings.lora.rank && settings.model.empty()) reject("--lora needs a --model to adapt");
  // The smallest preset stands in, until the data and the device are known.
  if (leaves_size_open(settings)) return ModelSource::of_k_preset(kLeastDepth, kGpt2Vocab);
  if (settings.model.empty()) {
    reject(
        "--model is required: a model to go on from, or a preset such as k6 for fresh weights. "
        "A budget of --tokens or --minutes would choose a preset");
  }
  const std::string spec = directory.model_to_open(settings.model);
  ModelSource model(spec, spec == settings.model ? settings.base : "");
  const auto& resumed = directory.resumed();
  if (resumed && resumed->snapshot.config().lora) model.attach_adapter(resumed->folder);
  return model;
}

/// By default all examples are validated on. For text the default follows the batch that was asked
/// for, and not the one that fits, so that it depends on neither the device nor the ranks.
void resolve_validation_tokens(TrainSettings& settings, Dataset& data) {
  constexpr int64_t kBatches = 20;
  constexpr int64_t kRowsForAuto = 16;
  if (!data.validates() || (data.examples && !settings.val_tokens)) return;
  settings.val_tokens = limit_validation(
      data,
      settings.val_tokens.value_or(kBatches * settings.batch.value_or(kRowsForAuto) * data.seq));
}

void resolve_scored_validation(const TrainSettings& settings, Dataset& data) {
  if (settings.val_rewards.empty()) return;
  if (!data.examples || !data.validates() || settings.examples.kind != RecordKind::kExamples ||
      settings.examples.train_on == TrainOn::kAll) {
    reject(
        "--val-reward is for fine-tuning on the answers of chats or pairs, with validation; GRPO "
        "follows its own --reward");
  }
  data.scored = scored_validation(*data.examples, settings.val_rewards);
}

/// A trained model goes on with the mask that it has.
void resolve_document_mask(RunPlan& plan) {
  if (plan.data.examples) return;
  DocumentMaskChoice& choice = plan.settings.document_mask;
  if (choice == DocumentMaskChoice::kAuto && !plan.directory.resumed() && !plan.model.is_fresh() &&
      plan.model.is_fetched() && has_document_mask(plan.model.weights(0)))
    choice = DocumentMaskChoice::kOn;
  if (choice != DocumentMaskChoice::kOn) return;
  const DocumentMask& mask = plan.data.document_mask.emplace(plan.data.tokenizer);
  if (!plan.directory.resumed()) mask.check_against_chats(plan.data.train, plan.data.tokenizer);
}

/// A step has room for all of its answers at their longest.
void resolve_room_for_answers(RunPlan& plan, const ExampleSets& problems, bool chose_batch) {
  TrainSettings& settings = plan.settings;
  const int64_t rows = std::max<int64_t>(most_rows(problems, settings.grpo), plan.group.ranks());
  // A narrow model needs more tokens at once to fill a GPU.
  const int64_t on_gpu = plan.model.config().channels <= 1024 ? 16384 : 8192;
  const int64_t usual_tokens = plan.compute.backend->info().is_gpu ? on_gpu : 2048;
  if (!chose_batch)
    settings.batch =
        std::clamp<int64_t>(usual_tokens / problems.seq, 1, ceil_div(rows, plan.group.ranks()));
  settings.tokens_per_step = round_up(rows, settings.batch.value_or(1)) * problems.seq;
}

/// Few examples get smaller steps, so that there are enough of them to learn from.
void resolve_example_settings(RunPlan& plan, const ExampleSets& examples) {
  constexpr int64_t kEnoughSteps = 64;
  TrainSettings& settings = plan.settings;
  const bool chose_batch =
      settings.batch != TrainSettings().batch || settings.given.contains("--batch");
  if (settings.examples.reads_problems()) {
    resolve_room_for_answers(plan, examples, chose_batch);
  } else if (!chose_batch && !settings.tokens_per_step) {
    settings.batch =
        std::clamp<int64_t>(examples.rows / kEnoughSteps, 1, settings.batch.value_or(1));
  }
  // A template may print the date, and a resumed run must get the same tokens.
  if (settings.examples.chat_date.empty()) settings.examples.chat_date = todays_date();
}

/// An adapter's usual rate is 2e-4 for a width of 4096. Narrower models need more.
double default_rate(const Config& config, bool fine_tuning, bool is_gentle) {
  if (config.lora)
    return std::min(2e-4 * 4096 / static_cast<double>(config.channels), 1e-3) /
           (is_gentle ? 10 : 1);
  if (is_gentle) return 1e-6;
  return fine_tuning ? 5e-5 : 6e-4;
}

/// From scratch, AdamW's estimate of each gradient's size is poor for some hundreds of steps,
/// however long the run is. A run of under 100 steps is taken for a trial.
int64_t default_warmup(int64_t steps, bool is_adamw_from_scratch) {
  if (!is_adamw_from_scratch || steps < 100) return steps / 20;
  return std::max(steps / 20, std::min<int64_t>(250, 2 * steps / 5));
}

Schedule schedule_for(const TrainSettings& settings, const Config& config, bool fine_tuning) {
  const int64_t steps = settings.steps.value_or(1);
  const bool is_adamw_from_scratch =
      !fine_tuning && !config.lora && settings.optimizer == OptimizerChoice::kAdamW;
  return {settings.schedule,
          settings.lr.value_or(default_rate(config, fine_tuning, nudges(settings.objective))),
          settings.final_lr_fraction,
          settings.warmup.value_or(default_warmup(steps, is_adamw_from_scratch)), steps};
}

/// An adapter's base is drawn again whenever it is loaded, and always in the usual way.
void check_init(const TrainSettings& settings, const ModelSource& model) {
  if (settings.init == InitChoice::kAuto) return;
  if (!model.is_fresh()) reject("--init is for fresh weights, and {} is trained", settings.model);
  if (settings.init == InitChoice::kZero && settings.lora.rank)
    reject("--init zero and --lora exclude each other");
}

bool ends_early(const TrainSettings& settings, const std::optional<BestModel>& best,
                int64_t steps_done) {
  const int64_t patience = settings.early_stopping.value_or(0);
  const int64_t val_every = settings.val_every.value_or(0);
  return patience > 0 && val_every > 0 && best && (steps_done - best->step) / val_every >= patience;
}

/// The steps at which --early-stopping has ended the run that is resumed.
std::set<int64_t> early_stops(const RunPlan& plan) {
  const auto& resumed = plan.directory.resumed();
  if (!resumed) return {};
  std::set<int64_t> steps = resumed->settings.early_stops;
  if (ends_early(merged_with({}, resumed->settings.flags), plan.best, resumed->snapshot.steps))
    steps.insert(resumed->snapshot.steps);
  return steps;
}

RunSettings stored_settings(const RunPlan& plan) {
  StoredFlags flags = to_stored(plan.settings);
  // A resumed run keeps the record of the model and the tokenizer that it started from.
  if (const auto& resumed = plan.directory.resumed()) {
    const StoredFlags& before = resumed->settings.flags;
    if (before.contains("--model")) flags["--model"] = before.at("--model");
    if (before.contains("--tokenizer")) flags.emplace("--tokenizer", before.at("--tokenizer"));
  }
  const Compute& compute = plan.compute;
  RunSettings stored{
      std::move(flags),
      {{"model shape", to_string(plan.model.config())},
       {"data", plan.data.identity},
       {"device", fmt::format("{}{} in {}", ranks_of(compute), compute.backend->info().name,
                              compute.precision())}},
      plan.directory.resumed() ? plan.directory.resumed()->settings.data_rules : DataRules(),
      plan.schedule.rewarm};
  if (plan.data.examples) stored.held_out = held_out_json(*plan.data.examples);
  if (plan.data.validates_on_train) stored.facts["validation"] = "on data that is trained on";
  stored.early_stops = early_stops(plan);
  if (plan.step_milliseconds)
    stored.facts[kStepTimeFact] = fmt::format("{}", *plan.step_milliseconds);
  return stored;
}

void check_early_stopping(const RunPlan& plan) {
  const TrainSettings& settings = plan.settings;
  if (settings.early_stopping.value_or(0) == 0) return;
  const auto& resumed = plan.directory.resumed();
  const bool had_it = resumed && resumed->settings.flags.contains("--early-stopping");
  if (!plan.data.validates() || (plan.data.validates_on_train && !had_it)) {
    reject(
        "--early-stopping needs data that is not trained on, and this run holds none out; give "
        "--val files or a fraction, such as 0.1");
  }
  if (settings.val_every == 0) reject("--early-stopping needs validations, and --val-every is 0");
  if (settings.no_keep_best) reject("--early-stopping and --no-keep-best exclude each other");
}

/// Whether the log has all that belongs to the resumed step.
bool has_logged_resumed_step(const RunPlan& plan, int64_t step) {
  if (plan.data.validates()) return plan.directory.validated_line().has_value();
  bool is_logged = false;
  for_each_logged_step(plan.directory.path() / kMetricsName,
                       [&](const ParsedJson& line, std::string_view) {
                         is_logged = is_logged || line["step"] == step;
                       });
  return is_logged;
}

/// Fills in what the resumed run had reached. Rank 0 reads it, and tells the others.
void recall_progress(RunPlan& plan) {
  const bool is_root = plan.group.is_root();
  const auto& resumed = plan.directory.resumed();
  const std::optional<BestModel> stored =
      is_root && plan.settings.resume ? stored_best_model(plan.directory.path()) : std::nullopt;
  const bool compares = stored && stored->validation == validation_identity(plan.data);
  if (stored && !compares && plan.data.validates())
    notice_once("the validation data has changed, so the next validation gives the best model");
  if (const int64_t step = plan.group.gather(compares ? stored->step : 0)[0]; step > 0) {
    plan.best = {best_model_path(plan.directory.path(), step), step,
                 plan.group.gather(compares ? stored->val_loss : 0)[0]};
  }
  if (!resumed) return;
  const int64_t done = resumed->snapshot.steps;
  plan.was_validated = plan.group.gather(is_root && has_logged_resumed_step(plan, done))[0];
  // A run that stopped between its last checkpoint and its last validation is not finished yet.
  plan.is_finished =
      plan.was_validated && (done >= plan.schedule.steps || plan.stops_early(plan.best, done));
}

// These are the stages of planning. Each default that one works out goes back into the plan's
// `settings`, so that a resumed run keeps it.

RunPlan with_model_and_data(const TrainSettings& requested,
                            const distributed::ProcessGroup& group) {
  const RunDirectory directory = open_directory(requested, group);
  TrainSettings settings = agreed_settings(requested, directory, group);
  ModelSource model = open_model(settings, directory);
  resolve_objective(settings, directory.resumed().has_value());
  reject_stored_programs(requested, settings);
  const bool starts_preset = model.is_k_preset() && !directory.resumed() && !settings.lora.rank;
  Dataset data = open_dataset(settings, model, directory.resumed());
  check_init(settings, model);
  if (starts_preset) settings = with_preset_defaults(settings);
  settings.lora.apply_to(model);
  if (settings.lora.rank && model.is_fresh())
    notice_once("--model has fresh weights, and --lora leaves them as they are");
  group.require_same({{"the model's shape", to_string(model.config())},
                      {"whether --model is trained", model.is_fresh() ? "no" : "yes"}});
  require_same_data(data, group);
  if (!settings.dry_run) model.fetch();
  RunPlan plan{group,         directory,      std::move(settings), std::move(model),
               starts_preset, std::move(data)};
  resolve_document_mask(plan);
  if (!plan.settings.teacher.empty()) {
    ModelSource& teacher = plan.teacher.emplace(plan.settings.teacher);
    check_teacher(teacher, plan.model.config(), plan.data.tokenizer, plan.data.seq);
    if (!plan.settings.dry_run) teacher.fetch();
  }
  if (!directory.resumed())
    train_untrained_tokens(plan.model, plan.settings.lora, plan.data, group);
  return plan;
}

/// Opens the device, and fills in the defaults that the size of a step depends on.
RunPlan with_device(RunPlan plan) {
  TrainSettings& settings = plan.settings;
  settings.compute.only_plans = settings.dry_run && settings.memory_gib;
  plan.compute = settings.compute.open(plan.group);
  if (settings.compute.only_plans && settings.compute.device == DeviceChoice::kAuto &&
      !plan.compute.backend->info().is_gpu)
    notice_once("this plan is for the CPU; for a card with that --memory, add --device cuda");
  settings.seq = plan.data.seq;
  resolve_validation_tokens(settings, plan.data);
  if (plan.data.examples) resolve_example_settings(plan, *plan.data.examples);
  resolve_scored_validation(settings, plan.data);
  if (settings.optimizer == OptimizerChoice::kMuon && !settings.muon_lr_factor)
    settings.muon_lr_factor = !plan.model.is_fresh() || plan.starts_preset ? 1 : 8;
  plan.sample_tokens = settings.sample_tokens.value_or(plan.data.tokenizer.is_bytes() ? 256 : 64);
  return plan;
}

RunPlan with_schedule(RunPlan plan) {
  TrainSettings& settings = plan.settings;
  const bool fine_tuning = !plan.model.is_fresh();
  settings.tokens_per_step = plan.step.tokens();
  if (plan.step.micro_batches % plan.compute.ranks() != 0) {
    notice_once(fmt::format("{} ranks do not divide a step's {} micro-batches, so some will wait",
                            plan.compute.ranks(), plan.step.micro_batches));
  }
  if (plan.model.config().lora.quantization != Quantization::kNone)
    settings.recompute = plan.step.recompute;
  plan.schedule = schedule_for(settings, plan.model.config(), fine_tuning);
  settings.lr = plan.schedule.peak;
  settings.warmup = plan.schedule.warmup;
  plan.val_every = settings.val_every.value_or(
      fine_tuning ? std::min<int64_t>(250, ceil_div(plan.schedule.steps, 10)) : 250);
  settings.val_every = plan.val_every;
  // What the model writes is the best sign of a reward that it has found a way around.
  if (settings.examples.reads_problems() && !chosen_names(settings).contains("--sample-every"))
    settings.sample_every = plan.val_every;
  return plan;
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

RunPlan plan_run(const TrainSettings& requested, const distributed::ProcessGroup& group) {
  RunPlan plan = with_schedule(sized(with_device(with_model_and_data(requested, group))));
  check_early_stopping(plan);
  recall_progress(plan);
  if (const auto& resumed = plan.directory.resumed(); resumed && !plan.is_finished)
    plan.schedule.rewarm = rewarm_for(plan.schedule, *resumed);
  plan.stored = stored_settings(plan);
  check_changes(plan);
  if (plan.starts_preset) advise_on_preset(plan);
  return plan;
}

Tokenizer RunPlan::saved_tokenizer() const {
  // Only a model that starts fresh on text learns the start token that this adds. A trained one
  // keeps its post-processor, and a resumed run's own tokenizer has the right one already.
  const bool has_own = directory.resumed() && settings.text.tokenizer.empty();
  const bool learns_start = model.is_fresh() && !data.examples && !has_own;
  return with_tuned_on_pairs(learns_start ? data.tokenizer.for_trained_model() : data.tokenizer,
                             data.examples && data.tokenizer.chat_templates().empty());
}

AdapterBase RunPlan::adapter_base() const {
  return model.config().lora ? model.adapter_base(step.seed) : AdapterBase();
}

bool RunPlan::stops_early(const std::optional<BestModel>& best_so_far, int64_t steps_done) const {
  return ends_early(settings, best_so_far, steps_done);
}

}  // namespace kiln
