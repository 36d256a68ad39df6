#pragma once

#include <map>
#include "train/loop/step.h"

namespace kiln {

/// Runs steps in which each micro-batch has a size of its own: that of its distinct tokens. One
/// with no target is left out. Each size is recorded once, as a part of a step.
class VaryingStep {
 public:
  /// Both must outlive it.
  VaryingStep(Executor& executor, const TrainingState& state)
      : executor_(executor), state_(state) {}

  /// Host memory for `submit`.
  [[nodiscard]] Tensor allocate_staging() const;
  /// Queues a step on these planes of its batch, which are in the state's `input` too. `staging` is
  /// in use until the step has ended.
  void submit(const Tensor& planes, const Tensor& staging);

 private:
  struct Key {
    SharingSizes sizes;
    bool first, last;
    auto operator<=>(const Key&) const = default;
  };

  [[nodiscard]] Batch batch_of(SharingSizes sizes) const;
  [[nodiscard]] int64_t scratch_bytes(SharingSizes sizes);
  /// Fills a copy of the state's `part`. Returns nothing if no token has a target.
  [[nodiscard]] std::optional<SharingSizes> stage(const Tensor& planes, int64_t index,
                                                  const Tensor& part);
  void record(const Key& key, const Tensor& part);

  Executor& executor_;
  const TrainingState& state_;
  std::map<SharingSizes, int64_t> scratch_bytes_;
  std::map<Key, Replay> replays_;
};

}  // namespace kiln
