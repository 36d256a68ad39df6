#pragma once

#include "infer/sampler.h"
#include "ops/executor.h"

namespace kiln {

/// What the op `AdjustLogits` keeps on the device for each of the sequences that run.
class LogitRules {
 public:
  LogitRules(const Executor& executor, int64_t slots, int64_t vocab);

  /// Gives the slot to a sequence whose next step reads the last of `tokens`. It has no mask yet.
  void start(int32_t slot, std::span<const int32_t> tokens, std::size_t prompt_size,
             const SamplerSettings& sampler);
  /// Takes a mask of TokenConstraint's, which holds from the next `send_masks` on.
  void set_mask(int32_t slot, std::span<const int32_t> mask);
  /// Queues one copy for all the masks, if any has changed.
  void send_masks();

  /// Runs the op. Its other operands are for each row of `logits`.
  [[nodiscard]] Tensor adjusted(Executor& executor, const Tensor& logits, const Tensor& tokens,
                                const Tensor& slots, const Tensor& penalties) const;

 private:
  const Executor& executor_;
  Tensor tallies_, biases_, masks_, staged_masks_;
  bool has_new_masks_ = false;
};

}  // namespace kiln
