// Decoding a token through all of GPT-2's layers in one kernel.
#pragma once

#include "model/batch.h"
#include "model/config.h"
#include "model/layers/ops.h"

namespace kiln {

/// The kernel has no RoPE, so it serves only models with learned positions.
[[nodiscard]] inline bool suits_one_kernel(const Config& config) {
  return config.learned_positions();
}

/// Returns the logits that `logits_by` makes of the embeddings `x`. The kernel learns its stages
/// from a trace of that function. If the trace has other ops, as with adapters, the function runs
/// itself.
[[nodiscard]] Tensor decode_in_one_kernel(Ops& op, const Batch& batch, const Tensor& x,
                                          const std::function<Tensor(Ops&)>& logits_by);

}  // namespace kiln
