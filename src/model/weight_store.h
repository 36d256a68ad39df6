#pragma once

#include "model/parameter_table.h"
#include "ops/executor.h"

namespace kiln {

/// Keeps the blocks' matrices elsewhere than on this device, which has room for only `kSlots`
/// blocks: one that works, and the next. Block i always comes to slot i mod kSlots, so its views
/// never change, and a graph can record a pass. Norms, biases and adapters stay on the device.
class WeightStore {
 public:
  static constexpr int64_t kSlots = 2;

  virtual ~WeightStore() = default;

  /// Takes a frozen block out of its slot, into which it has been uploaded.
  virtual void keep(const Executor& executor, int64_t layer) = 0;

  /// Precedes a pass that is no part of a training step. No graph can record this.
  virtual void announce_pass(Executor& executor) = 0;
  /// Has the main stream wait for a block, and prefetches the one after it.
  virtual void take_forward(Executor& executor, int64_t layer) = 0;
  /// The same, for the blocks in falling order after a forward pass. It also readies the
  /// slot for the block's gradients.
  virtual void take_backward(Executor& executor, int64_t layer, bool accumulate) = 0;
  /// Starts sending a block's gradients off. After block 0, the main stream waits for all of them.
  virtual void release_backward(Executor& executor, int64_t layer, bool accumulate) = 0;
};

/// The table as the device sees it beside a store: the blocks' matrices have their offsets in the
/// slots, which are the last regions of their layout. A slot's size is a multiple of `granule`.
[[nodiscard]] ParameterTable with_blocks_in_slots(ParameterTable table, int64_t granule);

}  // namespace kiln
