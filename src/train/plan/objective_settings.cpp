#include "train/plan/objective_settings.h"
#include <fmt/ranges.h>
#include "core/check.h"
#include "data/examples.h"
#include "infer/rewards.h"
#include "train/task/source_files.h"

namespace kiln {
namespace {

/// For an objective under which the model writes its own answers.
void resolve_sampling(TrainSettings& settings, bool is_resumed) {
  if (settings.minutes || settings.tokens || (settings.tokens_per_step && !is_resumed))
    reject(
        "--minutes, --tokens and --tokens-per-step do not apply where the model decides the "
        "lengths; give --steps and --prompts-per-step");
  if (settings.dropout > 0 || settings.lora.dropout > 0)
    reject(
        "dropout does not go with a model's own answers: the model that trains must be the one "
        "that answered");
  settings.examples.kind = RecordKind::kProblems;
}

void resolve_grpo(TrainSettings& settings, bool is_resumed) {
  if (settings.grpo.rewards.empty()) reject("--objective grpo needs a --reward");
  if (settings.grpo.group < 2)
    reject("--group 1: GRPO compares the answers to a prompt, so it needs 2 or more");
  for (const std::string& spec : settings.grpo.rewards)
    std::ignore = Reward(spec, settings.grpo.max_tokens, settings.grpo.functions.get());
  resolve_sampling(settings, is_resumed);
}

void resolve_distillation(TrainSettings& settings, bool is_resumed) {
  if (settings.teacher.empty()) reject("--objective distill needs a --teacher");
  const TextOptions& reading = settings.text.reading;
  if (settings.answers == AnswersChoice::kAuto)
    settings.answers = holds_only_prompts(files_of(find_sources(settings, reading.rules).data),
                                          reading, settings.examples)
                           ? AnswersChoice::kOwn
                           : AnswersChoice::kData;
  const bool answers_itself = settings.answers == AnswersChoice::kOwn;
  if (!settings.beta) settings.beta = answers_itself ? 1 : 0;
  if (settings.beta > 1) reject("--beta is from 0 to 1 for --objective distill");
  if (!answers_itself) return;
  const std::set<std::string> chosen = chosen_names(settings);
  if (!chosen.contains("--group")) settings.grpo.group = 1;
  if (!chosen.contains("--prompts-per-step")) settings.grpo.prompts = 32;
  resolve_sampling(settings, is_resumed);
}

void resolve_preferences(TrainSettings& settings) {
  const bool is_simpo = settings.objective == ObjectiveChoice::kSimpo;
  const bool is_kto = settings.objective == ObjectiveChoice::kKto;
  settings.examples.kind = is_kto ? RecordKind::kLabelled : RecordKind::kPreferences;
  // SimPO's are those of its paper. The others are TRL's.
  if (!settings.beta) settings.beta = is_simpo ? 2.5 : 0.1;
  if (settings.beta < 1e-6) reject("--beta must be at least 1e-6 for preferences");
  if (is_simpo && !settings.margin) settings.margin = 0.55 * settings.beta.value_or(0);
}

void reject_unused_settings(const TrainSettings& settings) {
  using enum ObjectiveChoice;
  const ObjectiveChoice objective = settings.objective;
  if (settings.margin && objective != kSimpo) reject("--margin is for --objective simpo");
  if (settings.undesirable_weight && objective != kKto)
    reject("--undesirable-weight is for --objective kto");
  if (objective != kDistill &&
      (!settings.teacher.empty() || settings.answers != AnswersChoice::kAuto))
    reject("--teacher and --answers are for --objective distill");
  if (settings.beta && (objective <= kSft || objective == kGrpo))
    reject("--beta is for an --objective that learns from preferences or from a teacher");
  if (settings.skip_loss_z > 0 && nudges(objective))
    reject(
        "--skip-loss-z watches a cross-entropy, so it does not go with this objective; "
        "--skip-norm-z does");
  const GrpoSettings& given = settings.grpo;
  const GrpoSettings sizes{
      .group = given.group, .prompts = given.prompts, .max_tokens = given.max_tokens};
  if (objective != kGrpo && given != (settings.examples.reads_problems() ? sizes : GrpoSettings()))
    reject(
        "--reward, --group, --max-tokens and their like are for --objective grpo, and those that "
        "set sizes also for distill with --answers own");
}

}  // namespace

void reject_stored_programs(const TrainSettings& requested, const TrainSettings& merged) {
  const auto check = [](const char* flag, const Setting::Values& given,
                        const Setting::Values& specs) {
    const auto is_program = [](const std::string& spec) { return spec.starts_with("command:"); };
    if (!given.empty() || std::ranges::none_of(specs, is_program)) return;
    reject(
        "the run's files name a program to run, which kiln takes only from you; give its {} again: "
        "{}",
        flag, fmt::join(specs, " "));
  };
  check("--reward", requested.grpo.rewards, merged.grpo.rewards);
  check("--val-reward", requested.val_rewards, merged.val_rewards);
}

void resolve_objective(TrainSettings& settings, bool is_resumed) {
  using enum ObjectiveChoice;
  ObjectiveChoice& objective = settings.objective;
  const TextOptions& reading = settings.text.reading;
  if (objective == kAuto && !is_resumed && !settings.grpo.rewards.empty()) objective = kGrpo;
  if (objective == kAuto && !is_resumed && !settings.teacher.empty()) objective = kDistill;
  if (objective == kAuto && !is_resumed &&
      holds_preferences(files_of(find_sources(settings, reading.rules).data), reading,
                        settings.examples))
    objective = kDpo;
  if (objective == kGrpo) {
    resolve_grpo(settings, is_resumed);
  } else if (objective == kDistill) {
    resolve_distillation(settings, is_resumed);
  } else if (objective > kSft) {
    resolve_preferences(settings);
  }
  reject_unused_settings(settings);
}

bool nudges(ObjectiveChoice objective) {
  return objective > ObjectiveChoice::kSft && objective != ObjectiveChoice::kDistill;
}

}  // namespace kiln
