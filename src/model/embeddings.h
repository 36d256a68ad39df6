// From tokens to the input of the first block, and back.
#pragma once

#include "model/batch.h"
#include "model/weights.h"

namespace kiln {

/// What the embeddings' backward pass needs. It is empty as far as they are frozen.
struct SavedEmbeddings {
  Tensor sorted_tokens, sorted_positions;
  SavedLayerEmbeddings of_layers;
};

/// Returns the start of the residual stream, and puts the layers' own inputs in `shared`.
[[nodiscard]] Tensor embed(Ops& op, const Weights& w, const Batch& batch, SharedTensors& shared,
                           SavedEmbeddings& saved);

/// Fills the embeddings' gradients from dy, which it overwrites. The side stream must have been
/// joined.
void embed_backward(Ops& op, const Weights& w, const Batch& batch, const SharedTensors& shared,
                    const SavedEmbeddings& saved, const Tensor& dy);

}  // namespace kiln
