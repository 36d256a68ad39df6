#include "train/plan/run_task.h"
#include "train/task/distill.h"
#include "train/task/grpo.h"
#include "train/task/kto.h"
#include "train/task/preferences.h"

namespace kiln {
namespace {

float beta_of(const TrainSettings& settings) {
  return static_cast<float>(settings.beta.value_or(0));
}

PreferenceLoss preference_loss_of(const TrainSettings& settings) {
  return {static_cast<PreferenceKind>(static_cast<int>(settings.objective) -
                                      static_cast<int>(ObjectiveChoice::kDpo)),
          beta_of(settings), static_cast<float>(settings.margin.value_or(0))};
}

KtoSettings kto_settings_of(const TrainSettings& settings) {
  return {beta_of(settings), static_cast<float>(settings.undesirable_weight.value_or(1))};
}

}  // namespace

std::shared_ptr<const Objective> objective_of(const RunPlan& plan) {
  const TrainSettings& settings = plan.settings;
  if (const std::optional<ModelSource>& teacher = plan.teacher) {
    // A dry run downloads no weights, so it plans with the teacher's shape.
    return distillation_objective(
        {plan.compute,
         teacher->is_fetched() ? *teacher : ModelSource(to_string(teacher->config()))},
        {beta_of(settings)});
  }
  switch (settings.examples.kind) {
    case RecordKind::kPreferences:
      return preference_objective(preference_loss_of(settings));
    case RecordKind::kLabelled:
      return kto_objective(kto_settings_of(settings));
    case RecordKind::kProblems:
      return grpo_objective();
    default:
      return mean_cross_entropy();
  }
}

TaskContext task_context(const RunPlan& plan, const StepSettings& step, Executor& executor,
                         const Weights& weights) {
  return {executor,           weights,   plan.group, step.batch, step.seq,
          step.micro_batches, step.seed, step.graph};
}

std::unique_ptr<Task> open_task(const RunPlan& plan, Engine& engine,
                                const ReferenceFor& reference_for) {
  if (!plan.data.examples) return nullptr;
  const TrainSettings& settings = plan.settings;
  const ExampleSets& sets = *plan.data.examples;
  const TaskContext context =
      task_context(plan, plan.step, engine.executor(), engine.state().weights);
  switch (settings.examples.kind) {
    case RecordKind::kPreferences:
      return preference_task(context, sets, preference_loss_of(settings), reference_for);
    case RecordKind::kLabelled:
      return kto_task(context, sets, kto_settings_of(settings), reference_for);
    case RecordKind::kProblems:
      return plan.teacher ? own_answers_task(context, sets, settings.grpo,
                                             *engine.state().settings.objective)
                          : grpo_task(context, sets, settings.grpo);
    default:
      return nullptr;
  }
}

}  // namespace kiln
