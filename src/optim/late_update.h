#pragma once

#include "model/weight_store.h"
#include "optim/optimizer.h"

namespace kiln {

/// AdamW for blocks that are in host memory, put off until the next step's first forward pass. Each
/// block then comes with its gradients and its state, is updated in its slot, and goes back while
/// it works. So the traffic hides behind that pass, and the result has the same bits.
class LateUpdate {
 public:
  /// Only allocates. The optimizer must outlive it.
  LateUpdate(const Executor& executor, const Optimizer& optimizer, int64_t layers);

  /// Where a step leaves its gradient's norm.
  [[nodiscard]] const Tensor& norm() const { return norm_; }
  /// Follows each step that has been queued.
  void owe(const StepClock& clock);
  [[nodiscard]] bool is_owed() const { return is_owed_; }
  /// Makes an update that is owed at once, in host memory. It must precede any use of the blocks
  /// but a step's.
  void settle(Executor& executor);

  // A step's first pass makes these calls, in this order. They do nothing unless an update is owed.

  void begin_pass() { is_in_pass_ = std::exchange(is_owed_, false); }
  /// On the exchange stream, before the block's weights are asked for.
  void fetch(const Executor& executor, int64_t layer) const;
  /// Once the block has arrived.
  void apply(Executor& executor, int64_t layer) const;
  /// Has the main stream wait until all blocks are back.
  void end_pass();

 private:
  struct Slot {
    Tensor m, v, master;  ///< There is no `master` if the working weights are the only ones.
    std::unique_ptr<Event> sent;
  };

  [[nodiscard]] AdamW on_host(int64_t layer) const;
  [[nodiscard]] AdamW in_slot(int64_t layer) const;

  const Optimizer& optimizer_;
  int64_t layers_;
  Tensor norm_;
  StepClock clock_;
  std::array<Slot, WeightStore::kSlots> slots_;
  bool is_owed_ = false;
  bool is_in_pass_ = false;
};

}  // namespace kiln
