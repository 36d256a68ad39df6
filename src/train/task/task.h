#pragma once

#include "distributed/process_group.h"
#include "train/task/batch_source.h"
#include "train/task/objective.h"

namespace kiln {

/// The model as it trains, and the size of its steps.
struct TaskContext {
  Executor& executor;
  const Weights& weights;
  const distributed::ProcessGroup& group;
  int64_t batch, seq, micro_batches;
  uint64_t seed = 0;
  bool graph = true;

  [[nodiscard]] int64_t rows() const { return batch * micro_batches; }
};

/// The batches and the validation of an objective that needs more than a mean over given tokens.
class Task : public BatchSource {
 public:
  /// All ranks must call it. A lower loss is the better one.
  [[nodiscard]] virtual StepScore validate() = 0;
  /// What making a step's batch has shown. Each step's can be taken once.
  [[nodiscard]] Metrics take_metrics(int64_t step) {
    auto own = metrics_.extract(step);
    return own ? std::move(own.mapped()) : Metrics();
  }

 protected:
  void set_metrics(int64_t step, Metrics metrics) { metrics_[step] = std::move(metrics); }

 private:
  std::map<int64_t, Metrics> metrics_;
};

}  // namespace kiln
