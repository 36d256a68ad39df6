#pragma once

#include "model/layers/delta_net.h"
#include "model/layers/layer_embeddings.h"
#include "model/layers/mixture.h"
#include "model/layers/self_attention.h"
#include "model/recompute.h"

namespace kiln {

/// What stands around a branch of the residual stream. Either norm may be absent.
struct BranchNorms {
  Norm before{}, after{};
  int64_t dropout_site = 0;  ///< Of the branch's output.
  Tensor multiplier{};       ///< Of the sum that `after` makes, if there is such a number.
};

/// One layer's parameters and settings.
struct Block {
  int64_t layer = 0;
  BranchNorms mixer_norms{};
  // The token mixer is DeltaNet if that is set, and otherwise attention.
  SelfAttention attention{};
  DeltaNet delta{};
  BranchNorms mlp_norms{};
  // The feed-forward part is the mixture or the MLP. An empty MLP stands for the mixture's last
  // layer,
  // which takes its gradient as it is.
  Mlp mlp{};
  Mixture mixture{};
  // A third branch, if `input` is set.
  BranchNorms input_norms{};
  LayerInput input{};
};

struct SavedNorms {
  Normed before, after;
};

/// What a block's forward pass leaves for its backward pass.
struct SavedBlock {
  SavedNorms mixer_norms;
  SavedAttention attention;
  SavedDeltaNet delta;
  SavedNorms mlp_norms;
  SavedMlp mlp;
  SavedMixture mixture;
  SavedNorms input_norms;
  SavedLayerInput input;
};

/// The one block, for training, prefill and decoding. `cache` is this layer's, or empty. If its
/// last branch ends in a norm, the result has no branch left to add.
Residual block_forward(Ops& op, const Block& w, const Batch& batch, const Tensor& cache,
                       SharedTensors& shared, Residual r, SavedBlock& s);

/// `d` holds the gradients of what `block_forward` returned, and the result those of what it was
/// given. The caller has dealt with `last_branch_of(w)`, and this deals with `source`.
Residual block_backward(Ops& op, const Block& w, const Batch& batch, SharedTensors& shared,
                        Residual d, SavedBlock s, const BranchSource& source);

/// The source of the branch that the block returns.
[[nodiscard]] BranchSource last_branch_of(const Block& w);

/// Drops what the level does not keep.
void drop_activations(SavedBlock& s, Recompute level);
/// Computes what `drop_activations` has dropped.
void recompute(Ops& op, const Block& w, const Batch& batch, SharedTensors& shared, SavedBlock& s);

}  // namespace kiln
