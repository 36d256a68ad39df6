#pragma once

#include "model/weights.h"

namespace kiln {

/// What the backward pass computes again instead of keeping. Each level includes those before it.
/// The same ops run on the same inputs, so no bit of the result changes.
enum class Recompute : uint8_t {
  kNone,   ///< A block keeps 16 values for each token and channel.
  kNorms,  ///< 14: the LayerNorm outputs go.
  kMlp,    ///< 6: the MLP's hidden layer goes.
  kBlock,  ///< 1: only the block's input stays.
};

/// Which block this is.
struct BlockPlace {
  int64_t layer;
  int64_t heads;

  // Dropout sites. Site 0 is the embedding's.
  [[nodiscard]] int64_t attention_site() const { return 3 * layer + 1; }
  [[nodiscard]] int64_t proj_site() const { return 3 * layer + 2; }
  [[nodiscard]] int64_t down_site() const { return 3 * layer + 3; }
};

struct Saved {
  Normed n1;
  Tensor qkv;
  Attended att;
  Normed n2;
  Activated up;
};

Residual block_forward(Ops& op, const Block& w, BlockPlace at, Residual r, Saved& s);

/// `d` holds the gradients of what `block_forward` returned, and the result those of what it was
/// given. `source` made that branch. The bias gradient of `down` falls to whoever made `d`.
Residual block_backward(Ops& op, const Block& w, const Block& grad, BlockPlace at, Residual d,
                        Saved s, const Ops::Branch& source);

/// Drops what the level does not keep.
void forget(Saved& s, Recompute level);
/// Computes what `forget` dropped.
void recall(Ops& op, const Block& w, BlockPlace at, Saved& s);

}  // namespace kiln
