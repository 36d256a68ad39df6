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

/// fp32 logits for rows of hidden states. Columns from `vocab` on are padding.
[[nodiscard]] Tensor logits_of(Ops& op, const Weights& w, const Tensor& hidden);

/// Fills the batch's losses, with no dropout.
void compute_losses(Ops& op, const Weights& w, const Batch& batch);

/// Each layer's keys and values, (rows, capacity, 2C).
using KvCache = std::vector<Tensor>;

/// Fills the start of the cache from (rows, T) tokens, or from (1, T) that all rows share.
void prefill(Ops& op, const Weights& w, const Tensor& tokens, const KvCache& cache);

/// Adds one token to each row of the cache, and returns the logits of the next. `tokens` is
/// (rows, 1), and `positions` says where they stand.
[[nodiscard]] Tensor decode(Ops& op, const Weights& w, const Tensor& tokens,
                            const Tensor& positions, const KvCache& cache);

struct GradientSettings {
  Pass pass;
  float loss_scale = 1;
  Recompute recompute = Recompute::kNone;
  /// Called once the ops that fill the gradients of a block's matrices are queued.
  std::function<void(int64_t layer)> after_block{};
};

/// Fills the batch's losses, and `grad` with the gradient of loss_scale · Σ losses.
void compute_gradients(Ops& op, const Weights& w, const Weights& grad, const Batch& batch,
                       const GradientSettings& settings);

}  // namespace kiln
