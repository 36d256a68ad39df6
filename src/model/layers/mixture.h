#pragma once

#include "model/layers/mlp.h"
#include "model/layers/norm.h"
#include "model/layers/router.h"

namespace kiln {

/// A mixture of experts, which is a layer's feed-forward part.
struct Mixture {
  Router router{};
  Experts experts{};
  // The rest is what SharedMlp describes. Any of it may be absent.
  Mlp shared{};
  Param shared_gate{};
  Norm router_norm{}, experts_norm{};  ///< Of the residual stream.
  Norm after_shared{}, after_experts{};

  explicit operator bool() const { return router.picks > 0; }
};

struct SavedMixture {
  Routes routes;
  SavedExperts experts;
  SavedMlp shared;
  Tensor shared_y, shared_logits;
  Normed router_input, experts_input, after_shared, after_experts;
};

/// `x` is the residual stream with the layer's usual norm of it.
[[nodiscard]] Tensor mixture(Ops& op, const Mixture& w, Normed& x, SavedMixture& saved);
/// Runs only as much of that as the backward pass needs.
[[nodiscard]] SavedMixture mixture_hidden(Ops& op, const Mixture& w, Normed& x);

/// Turns `d.branch` from the gradient of the output into that of `x.y`. What the mixture's own
/// norms pass back is added to `d.skip`.
void mixture_backward(Ops& op, const Mixture& w, Residual& d, const Normed& x,
                      const Balance& balance, SavedMixture& saved);

}  // namespace kiln
