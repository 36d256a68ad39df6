#pragma once

#include "model/block.h"

namespace kiln {

/// Device tensors, all (B, T): int32 tokens and targets, and the fp32 losses that a pass fills.
struct Batch {
  Tensor tokens, targets, losses;
};

[[nodiscard]] Batch allocate_batch(const Executor& executor, int64_t rows, int64_t seq);

/// The final LayerNorm's output, (B, T, C), with no dropout.
[[nodiscard]] Tensor hidden_states(Ops& op, const Weights& w, const Tensor& tokens);

/// Logits for rows of hidden states. Columns from `vocab` on are padding.
[[nodiscard]] Tensor logits_of(Ops& op, const Weights& w, const Tensor& hidden);

/// Fills the batch's losses, with no dropout.
void compute_losses(Ops& op, const Weights& w, const Batch& batch);

struct GradientSettings {
  Pass pass;
  float loss_scale = 1;
  Recompute recompute = Recompute::kNone;
};

/// Fills the batch's losses, and `grad` with the gradient of loss_scale · Σ losses.
void compute_gradients(Ops& op, const Weights& w, const Weights& grad, const Batch& batch,
                       const GradientSettings& settings);

}  // namespace kiln
