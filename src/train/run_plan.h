#pragma once

#include "formats/best_model.h"
#include "train/engine.h"
#include "train/run_data.h"

namespace kiln {

/// Says how this process finds the other ranks: by starting `settings.gpus` of them, or else from
/// the environment that a launcher has set.
[[nodiscard]] distributed::Launch launch_for(const TrainSettings& settings);

struct TextSample {
  std::string prompt{};
  std::string text{};  ///< The prompt, and then what the model wrote.
};

/// A run that is ready to train. Making one checks the settings, merges them with those of the run
/// that is resumed, opens the data and the device, and works out each default. It puts no weights
/// on the device, and changes nothing in the run directory.
struct RunPlan {
  /// All ranks of the group must call it.
  explicit RunPlan(const TrainSettings& requested, distributed::ProcessGroup process_group = {});

  /// Returns the validation and sampling that run between steps of this size, for a dry run.
  [[nodiscard]] OtherWork other_work(const StepSettings& sizes) const;
  /// Returns the device memory that the run needs with steps of this size.
  [[nodiscard]] int64_t device_bytes(const StepSettings& sizes) const;
  /// Continues the opening of the validation text, or answers its first example. With --val none
  /// the training data serves. A dry run returns no text.
  [[nodiscard]] TextSample sample(Executor& executor, const Weights& weights) const;
  /// These two go into the folder of each model that is saved.
  [[nodiscard]] Tokenizer saved_tokenizer() const;
  [[nodiscard]] AdapterBase adapter_base() const;
  /// Whether --early-stopping ends the run, after a validation at this step.
  [[nodiscard]] bool stops_early(const std::optional<BestModel>& best_so_far,
                                 int64_t steps_done) const;

  distributed::ProcessGroup group;
  RunDirectory directory;
  TrainSettings settings;  ///< As they are stored, with the defaults that were worked out.
  ModelSource model;
  bool starts_preset;  ///< It is a new run of a k preset, which has defaults of its own.
  RunData data;
  Compute compute;
  StepSettings step;
  Schedule schedule;
  int64_t steps_per_epoch = 0;
  std::optional<double> step_milliseconds;  ///< As they were timed for --minutes.
  int64_t val_every = 0;
  int64_t sample_tokens = 0;
  RunSettings stored;  ///< What goes into run.json and each checkpoint.

  // What a resumed run had reached.
  std::optional<BestModel> best;
  bool was_validated = false;  ///< At the step that it goes on from.
  bool is_finished = false;
};

}  // namespace kiln
