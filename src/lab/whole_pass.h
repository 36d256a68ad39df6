#pragma once

#include "model/batch.h"
#include "model/weights.h"
#include "ops/plan.h"

namespace kiln::lab {

/// All on the host, in fp32.
struct WholePass {
  Tensor logits;      ///< (B·T, vocab)
  Tensor losses;      ///< (B, T)
  HostWeights grads;  ///< Of the mean loss.
};

/// One forward and backward pass, to compare with another implementation's.
[[nodiscard]] WholePass run_whole_pass(const Compute& compute, const WeightSource& host,
                                       const Batch& rows,
                                       const TrainableFilter& trains = all_trainable);

/// A host copy of the gradients, with zeros for the parameters that are frozen.
[[nodiscard]] HostWeights download_gradients(Backend& backend, const Weights& weights);

}  // namespace kiln::lab
