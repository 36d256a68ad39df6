#pragma once

#include <array>

#include "model/snapshot.h"
#include "ops/plan.h"
#include "optim/schedule.h"
#include "train/loop/varying_step.h"

namespace kiln {

/// Why a step changed no weight.
enum class Skip : uint8_t { kNo, kNotFinite, kLossOutlier, kNormOutlier };

struct StepResult {
  int64_t step = 0;  ///< Steps done, this one included.
  double loss = 0;
  float grad_norm = 0;  ///< Before clipping.
  float learning_rate = 0;
  double milliseconds = 0;  ///< Since the step before it ended, so waiting for the host counts.
  float loss_z = 0;         ///< NaN until enough steps have been seen.
  float norm_z = 0;
  Skip skip = Skip::kNo;
  Metrics metrics{};  ///< The objective's, and the experts'.
};

/// Validation and sampling, which use the weights between steps and so need room in the memory
/// plan.
using EvalWork = std::function<void(Executor&, const Weights&)>;

/// The device memory that an Engine takes.
[[nodiscard]] int64_t training_bytes(const Compute& compute, const Config& config,
                                     const StepSettings& settings, const EvalWork& eval = {});

/// Runs training steps. It queues a step before it waits for the one before, so that the device
/// never waits for the host.
class Engine {
 public:
  /// Reads each parameter of `initial` once, in the order of the table.
  Engine(const Compute& compute, const WeightSource& initial, const StepSettings& settings,
         const EvalWork& eval = {});
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  /// Trains until `steps` are done. `batch_of` gives a whole step's batch on the host. The
  /// objective weighs all of it at once, however it is split, so each rank needs all targets and
  /// loss weights. If it throws, or `stop` says so, no more is queued, and what has been is
  /// reported first.
  void run(int64_t steps, const std::function<Batch(int64_t)>& batch_of, const Schedule& schedule,
           const std::function<void(const StepResult&)>& report,
           const std::function<bool()>& stop = {});

  /// Its tensors are read from the device when they are asked for, so it holds until the next
  /// `run`. Several ranks must all read the same tensors in the same order, and only the first gets
  /// them.
  [[nodiscard]] Snapshot snapshot();
  /// Takes all of a snapshot but its master weights, which the engine was made with.
  void restore(const Snapshot& snapshot);

  [[nodiscard]] int64_t steps_done() const { return queued_; }
  [[nodiscard]] Executor& executor() { return workspace_.executor(); }
  [[nodiscard]] const TrainingState& state() const { return state_; }

 private:
  /// The host's side of a step in flight.
  struct Slot {
    Tensor input, parts, losses, stats, expert_loads;
    float learning_rate = 0;
    std::unique_ptr<Event> done;
  };

  Slot& slot_of(int64_t step) { return slots_.at((step + std::ssize(slots_)) % slots_.size()); }

  void prepare();
  /// Records it, if it is the first of its kind.
  [[nodiscard]] const Replay& next_step();
  /// Queues the step whose batch is in its slot.
  void submit(float learning_rate, bool after_pause);
  StepResult collect(int64_t step);

  Workspace workspace_;
  Backend& backend_;
  TrainingState state_;
  std::array<Slot, 3> slots_;  ///< Two in flight, and the one whose end starts the older's timing.
  bool is_prepared_ = false;
  std::array<Replay, 2> steps_;         ///< The second also makes a late update.
  std::optional<VaryingStep> varying_;  ///< In the place of `steps_`.
  int64_t queued_ = 0;
  bool has_scales_ = false;
  bool is_root_;
  std::string hf_config_;
  OtherParts others_;
};

}  // namespace kiln
