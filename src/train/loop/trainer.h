#pragma once

#include "train/loop/run_writer.h"
#include "train/loop/train_loop.h"

namespace kiln {

struct TrainingSummary {
  Json last_line;                               ///< The last step's line in metrics.jsonl.
  Path model;                                   ///< The last checkpoint.
  std::optional<double> median_milliseconds{};  ///< Of a step. Empty if no step was left to take.
  int64_t memory_bytes = 0;                     ///< See `memory_in_use`.
  std::string sample{};
  std::optional<BestModel> best{};  ///< Of those that the run has kept.
  bool was_stopped = false;         ///< By the `StepListener`.
};

/// Gets each step's line of metrics. If it returns false, the run is saved and ends. Only a run
/// with one rank may do that.
using StepListener = std::function<bool(const Json& line)>;

/// Trains a planned run. Progress goes to the log. Only rank 0 writes to the run directory, and
/// only its summary is complete.
///
///   const RunPlan plan = plan_run(settings);
///   const TrainingSummary summary = Trainer(plan).train();
class Trainer {
 public:
  /// Loads the checkpoint, or else the model, onto the device, and starts the run directory. If
  /// the run is already finished, it does neither.
  explicit Trainer(const RunPlan& plan);

  /// Takes the remaining steps. Call it once.
  [[nodiscard]] TrainingSummary train(const StopCheck& should_stop = {},
                                      const StepListener& listener = {});

 private:
  const RunPlan& plan_;
  std::optional<RunWriter> writer_;
  std::optional<Engine> engine_;  ///< Empty if the run is already finished.
  TrainingSummary finished_;      ///< The result in that case.
};

/// Returns the memory in use on a GPU, by any process. For the CPU, it is what the step needs.
[[nodiscard]] int64_t memory_in_use(const Compute& compute, const Config& config,
                                    const StepSettings& settings);

}  // namespace kiln
