#include "train/plan/objective_settings.h"
#include <fmt/ranges.h>
#include "core/check.h"
#include "data/examples.h"
#include "infer/rewards.h"
#include "train/task/source_files.h"

namespace kiln {
namespace {

void resolve_grpo(TrainSettings& settings, bool is_resumed) {
  if (settings.grpo.rewards.empty()) reject("--objective grpo needs a --reward");
  for (const std::string& spec : settings.grpo.rewards)
    std::ignore = Reward(spec, settings.grpo.max_tokens);
  if (settings.minutes || settings.tokens || (settings.tokens_per_step && !is_resumed))
    reject(
        "--minutes, --tokens and --tokens-per-step do not go with rewards, where the model decides "
        "the lengths; give --steps and --prompts-per-step");
  if (settings.dropout > 0 || settings.lora.dropout > 0)
    reject("dropout does not go with rewards: the model that trains must be the one that answered");
  settings.examples.reads_problems = true;
}

}  // namespace

void reject_stored_programs(const TrainSettings& requested, const TrainSettings& merged) {
  for (const std::string& spec : merged.grpo.rewards) {
    if (spec.starts_with("command:") && requested.grpo.rewards.empty())
      reject(
          "the run's files name a program to run, which kiln takes only from you; give its "
          "--reward again: {}",
          fmt::join(merged.grpo.rewards, " "));
  }
}

void resolve_objective(TrainSettings& settings, bool is_resumed) {
  using enum ObjectiveChoice;
  ObjectiveChoice& objective = settings.objective;
  const TextOptions& reading = settings.text.reading;
  if (objective == kAuto && !is_resumed && !settings.grpo.rewards.empty()) objective = kGrpo;
  if (objective == kAuto && !is_resumed &&
      holds_preferences(files_of(find_sources(settings, reading.rules).data), reading,
                        settings.examples))
    objective = kDpo;
  if (settings.margin && objective != kSimpo) reject("--margin is for --objective simpo");
  if (objective != kGrpo && settings.grpo != GrpoSettings())
    reject("--reward, --group, --max-tokens and their like are for --objective grpo");
  if (settings.beta && (objective <= kSft || objective == kGrpo))
    reject("--beta is for an --objective that learns from preferences");
  if (objective <= kSft) return;
  if (settings.skip_loss_z > 0)
    reject(
        "--skip-loss-z watches a cross-entropy, so it does not go with this objective; "
        "--skip-norm-z "
        "does");
  if (objective == kGrpo) {
    resolve_grpo(settings, is_resumed);
    return;
  }
  settings.examples.reads_preferences = true;
  // SimPO's are those of its paper. The others are TRL's.
  if (!settings.beta) settings.beta = objective == kSimpo ? 2.5 : 0.1;
  if (objective == kSimpo && !settings.margin) settings.margin = 0.55 * *settings.beta;
}

std::optional<PreferenceLoss> preference_loss_of(const TrainSettings& settings) {
  if (!settings.examples.reads_preferences) return std::nullopt;
  return PreferenceLoss{static_cast<PreferenceKind>(static_cast<int>(settings.objective) -
                                                    static_cast<int>(ObjectiveChoice::kDpo)),
                        static_cast<float>(settings.beta.value_or(0)),
                        static_cast<float>(settings.margin.value_or(0))};
}

}  // namespace kiln
