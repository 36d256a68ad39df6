#pragma once

#include "formats/best_model.h"
#include "train/loop/engine.h"
#include "train/task/dataset.h"

namespace kiln {

/// Says how this process finds the other ranks: by starting `settings.gpus` of them, or else from
/// the environment that a launcher has set.
[[nodiscard]] distributed::Launch launch_for(const TrainSettings& settings);

/// What a run's settings resolve to. `plan_run` makes it, and nothing changes it afterwards.
struct RunPlan {
  /// The tokenizer and the name of the base go into the folder of each model that is saved.
  [[nodiscard]] Tokenizer saved_tokenizer() const;
  [[nodiscard]] AdapterBase adapter_base() const;

  /// Whether the best model is chosen by a reward. Its loss is then that reward with a minus.
  [[nodiscard]] bool follows_reward() const {
    return !settings.grpo.rewards.empty() || !settings.val_rewards.empty();
  }
  /// Whether --early-stopping ends the run, after a validation at this step.
  [[nodiscard]] bool stops_early(const std::optional<BestModel>& best_so_far,
                                 int64_t steps_done) const;

  distributed::ProcessGroup group;
  RunDirectory directory;
  TrainSettings settings;  ///< As they are stored, with the defaults that were worked out.
  ModelSource model;
  bool starts_preset;  ///< It is a new run of a k preset, which has defaults of its own.
  Dataset data;
  std::optional<ModelSource> teacher{};
  Compute compute{};
  StepSettings step{};
  Schedule schedule{};
  int64_t steps_per_epoch = 0;
  std::optional<double> step_milliseconds{};  ///< As they were timed for --minutes.
  int64_t val_every = 0;
  int64_t sample_tokens = 0;
  RunSettings stored{};  ///< What goes into run.json and each checkpoint.

  // What a resumed run had reached.
  std::optional<BestModel> best{};
  bool was_validated = false;  ///< At the step that it goes on from.
  bool is_finished = false;
};

/// Checks the settings, merges them with those of the run that is resumed, opens the data and the
/// device, and works out each default. It puts no weights on the device, and changes nothing in the
/// run directory. All ranks of the group must call it.
[[nodiscard]] RunPlan plan_run(const TrainSettings& requested,
                               const distributed::ProcessGroup& group = {});

}  // namespace kiln
