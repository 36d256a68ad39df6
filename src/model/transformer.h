#pragma once

#include "model/activation_stash.h"
#include "model/embeddings.h"
#include "model/head.h"
#include "model/kv_cache.h"

namespace kiln {

/// What a training pass keeps between `forward` and `backward`.
struct Activations {
  std::vector<SavedBlock> blocks;
  Normed last;
  SavedEmbeddings embeddings;
  SharedTensors shared;
  const ActivationStash* stash = nullptr;  ///< If it is set, it has the blocks' inputs.

  /// The final norm's output, (B, T, C), which an objective takes.
  [[nodiscard]] const Tensor& hidden() const { return last.y.plain; }
};

/// Called with the number of a region of the Layout, once the ops that fill its gradients are
/// queued. The embeddings and the vectors are left out, since they are complete only at the end.
using RegionListener = std::function<void(int64_t region)>;

// Training is `forward`, a loss's backward pass from the hidden states, and `backward`.

[[nodiscard]] Activations forward(Executor& executor, const Weights& w, const Batch& batch,
                                  Pass pass, Recompute level,
                                  const ActivationStash* stash = nullptr);

/// Fills the gradients of all trainable parameters but the head.
void backward(Executor& executor, const Weights& w, const Batch& batch, Pass pass,
              Activations saved, Tensor dhidden, const RegionListener& on_complete = {});

/// A function like `cross_entropy_backward`.
using LossBackward = std::function<Tensor(Executor&, const Weights&, const Batch&,
                                          const Tensor& hidden, const Tensor& losses, const Pass&)>;

struct GradientSettings {
  Pass pass{};
  Recompute recompute = Recompute::kNone;
  RegionListener on_complete{};
  LossBackward loss = cross_entropy_backward;
  const ActivationStash* stash = nullptr;  ///< It needs Recompute::kBlock.
};

/// Runs `forward`, the settings' loss and `backward`.
void compute_gradients(Executor& executor, const Weights& w, const Batch& batch,
                       const Tensor& losses, const GradientSettings& settings = {});

// A rank with no batch of its own must still give its share of the weights to the others' passes.
// These two make the same calls to the store as a pass does, and compute nothing.

void follow_forward(Executor& executor, const Weights& w);
/// Adds zeros to the gradients.
void follow_gradients(Executor& executor, const Weights& w, const RegionListener& on_complete);

/// As `compute_gradients`, while it finds FP8's scales from nothing: each op that casts first
/// measures its result.
void calibrate_fp8(Executor& executor, const Weights& w, const Batch& batch, const Tensor& losses,
                   GradientSettings settings = {});

// The passes below keep nothing for a backward pass, and have no dropout.

/// From the last block's result to the input of the head.
[[nodiscard]] Normed final_norm(Ops& op, const Weights& w, const Residual& r);

/// The final norm's output, (B, T, C).
[[nodiscard]] Tensor hidden_states(Executor& executor, const Weights& w, const Batch& batch);

/// Each token's cross-entropy, (B, T) in fp32.
[[nodiscard]] Tensor compute_losses(Executor& executor, const Weights& w, const Batch& batch);

/// Fills the start of the cache from (rows, T) tokens, or from (1, T) that all rows share. No layer
/// may be recurrent.
void prefill(Executor& executor, const Weights& w, const Tensor& tokens, const KvCache& cache);

/// Whether `decode` should be given page tables for so many sequences. A kernel that runs the whole
/// model for one sequence is faster without.
[[nodiscard]] bool decodes_with_pages(const Config& config, int64_t sequences);

/// Adds one token to each of R sequences, and returns the logits of the next. The batch has
/// `tokens` (R, 1) and `positions`. Without `page_tables`, each sequence has one row of the cache.
[[nodiscard]] Tensor decode(Executor& executor, const Weights& w, const Batch& batch,
                            const KvCache& cache);

/// Some rows of a batch, as (1, W) in ascending order, and their part of its `adapters`.
struct WantedRows {
  Tensor rows{}, adapters{};
};

/// Adds tokens of any sequences to a paged cache. The batch has `tokens` (R, 1), `positions` and
/// `page_tables`, and `state_slots` if the model is recurrent. Returns the logits after the
/// `wanted` rows, or nothing if there are none.
[[nodiscard]] Tensor extend_sequences(Executor& executor, const Weights& w, const Batch& batch,
                                      const KvCache& cache, const WantedRows& wanted);

}  // namespace kiln
