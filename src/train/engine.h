#pragma once

#include <array>

#include "data/loader.h"
#include "model/snapshot.h"
#include "ops/plan.h"
#include "optim/schedule.h"
#include "train/step.h"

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
};

/// Other uses of the weights between steps, which need room in the plan too.
using OtherWork = std::function<void(Ops&, const Weights&)>;

/// The device memory that an Engine takes.
[[nodiscard]] int64_t training_bytes(const Compute& compute, const Config& config,
                                     const StepSettings& settings, const OtherWork& other = {});

/// Runs training steps. It queues a step before it waits for the one before, so that the device
/// never waits for the host.
class Engine {
 public:
  Engine(const Compute& compute, const Weights& initial, const StepSettings& settings,
         const OtherWork& other = {});
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  /// Trains until `steps` are done. `rows_of` gives a step's rows, as Loader::rows does. If that
  /// throws, or `stop` says so, no more is queued, and what has been is reported first.
  void run(int64_t steps, const std::function<Tensor(int64_t)>& rows_of, const Schedule& schedule,
           const std::function<void(const StepResult&)>& report,
           const std::function<bool()>& stop = {});

  /// Its parts are read from the device when they are asked for, so it holds until the next `run`.
  /// Several ranks must all call this, and then only the first gets parts, on the host already.
  [[nodiscard]] Snapshot snapshot();
  /// Takes all of a snapshot but its master weights, which the engine was made with.
  void restore(const Snapshot& snapshot);

  [[nodiscard]] int64_t steps_done() const { return queued_; }
  [[nodiscard]] Ops& ops() { return workspace_.ops(); }
  [[nodiscard]] const TrainingState& state() const { return state_; }

 private:
  /// The host's side of a step in flight.
  struct Slot {
    Tensor rows, losses, verdict;
    float learning_rate = 0;
    std::unique_ptr<Event> done;
  };

  Slot& slot_of(int64_t step) { return slots_.at((step + std::ssize(slots_)) % slots_.size()); }
  [[nodiscard]] const Tensor& tensor_of(Snapshot::Part part) const;
  void prepare();
  void submit(const Tensor& rows, float learning_rate, bool after_pause);
  StepResult collect(int64_t step);

  Workspace workspace_;
  Backend& backend_;
  TrainingState state_;
  std::array<Slot, 3> slots_;  ///< Two in flight, and the one whose end starts the older's timing.
  Replay step_;
  int64_t queued_ = 0;
  bool has_scales_ = false;
};

}  // namespace kiln
