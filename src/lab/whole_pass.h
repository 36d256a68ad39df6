#pragma once

#include "model/weights.h"
#include "ops/plan.h"

namespace kiln::lab {

/// All on the host, in fp32.
struct WholePass {
  Tensor logits;  ///< (B·T, vocab)
  Tensor losses;  ///< (B, T)
  Weights grads;  ///< Of the mean loss.
};

/// One forward and backward pass, to compare with another implementation's.
[[nodiscard]] WholePass run_whole_pass(const Compute& compute, const Weights& host,
                                       const Tensor& tokens, const Tensor& targets);

}  // namespace kiln::lab
