// From the final norm's output to logits and losses. Losses are formed a chunk of rows at a time,
// so that a batch's logits never exist all at once. `losses` is (B, T) in fp32.
#pragma once

#include "model/weights.h"
#include "ops/divergence.h"

namespace kiln {

/// fp32 logits for rows of hidden states. Columns from `vocab` on are padding.
[[nodiscard]] Tensor logits_of(Executor& executor, const Weights& w, const Tensor& hidden);
/// The same within a pass. `adapters` are those of `hidden`'s rows.
[[nodiscard]] Tensor capped_logits(Ops& op, const Weights& w, const MatmulInput& hidden,
                                   const Tensor& adapters = {});

/// Fills `losses` with each token's cross-entropy.
void head_losses(Executor& executor, const Weights& w, const Batch& batch, const Tensor& hidden,
                 const Tensor& losses);

/// Fills `losses` with each token's cross-entropy. Of the objective Σ loss_weights · losses,
/// it fills the head's gradient, and returns that of the hidden states. An objective must overwrite
/// the head's gradient unless the pass accumulates, since a tied embedding's is added to it.
[[nodiscard]] Tensor cross_entropy_backward(Executor& executor, const Weights& w,
                                            const Batch& batch, const Tensor& hidden,
                                            const Tensor& losses, const Pass& pass);

/// The same, with `loss` on the batch's `pairs` added to the objective. A token's weight then
/// depends on the losses of its whole pair, so a head that trains runs twice.
[[nodiscard]] Tensor pair_loss_backward(Executor& executor, const Weights& w, const Batch& batch,
                                        const Tensor& hidden, const Tensor& losses,
                                        const Pass& pass, const PreferenceLoss& loss);

/// A teacher, with its hidden states for the same batch.
struct Teaching {
  const Weights& weights;
  Tensor hidden;
  DivergenceForm form;
};

// As `head_losses` and `cross_entropy_backward`, for each scored token's divergence from the
// teacher.
void divergence_losses(Executor& executor, const Weights& w, const Batch& batch,
                       const Tensor& hidden, const Tensor& losses, const Teaching& teaching);
[[nodiscard]] Tensor divergence_backward(Executor& executor, const Weights& w, const Batch& batch,
                                         const Tensor& hidden, const Tensor& losses,
                                         const Pass& pass, const Teaching& teaching);

}  // namespace kiln
