#pragma once

#include "model/ops.h"
#include "model/recompute.h"

namespace kiln {

/// What a block's forward pass leaves for its backward pass.
struct Saved {
  Normed n1;
  HeadsNormed qkv;
  Attended att;
  Normed n2;
  Activated up;
};

/// The one block, for training, prefill and decoding. `cache` is this layer's, or empty.
Residual block_forward(Ops& op, const Block& w, const Batch& batch, const Tensor& cache, Residual r,
                       Saved& s);

/// `d` holds the gradients of what `block_forward` returned, and the result those of what it was
/// given. The caller has filled the bias gradient of `down`, and this fills that of `source`.
Residual block_backward(Ops& op, const Block& w, const Batch& batch, Residual d, Saved s,
                        const BranchSource& source);

/// The source of the branch that the block returns.
[[nodiscard]] BranchSource last_branch_of(const Block& w);

/// Drops what the level does not keep.
void drop_activations(Saved& s, Recompute level);
/// Computes what was dropped.
void recompute(Ops& op, const Block& w, const Batch& batch, Saved& s);

}  // namespace kiln
