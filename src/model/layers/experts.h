#pragma once

#include "model/layers/linear.h"
#include "ops/expert_activation.h"
#include "ops/expert_rows.h"

namespace kiln {

/// Where a micro-batch's tokens go: the results of the ops Route and GroupPicks.
struct Routes {
  Tensor probabilities, picks, gates, spread;
  Groups groups;
  Tensor places, sources;
};

/// Gated MLPs, as stacks of their matrices. An adapter's A and B are stacked likewise.
struct Experts {
  Linear up{}, down{};
  Glu glu{};
};

/// What the experts' forward pass leaves for their backward pass, with a row for each pick.
struct SavedExperts {
  Tensor pre;                         ///< The input of the activation.
  Tensor low_rank_up, low_rank_down;  ///< The products with the adapters' A, if there are any.
};

/// Runs `up`, which is all that the backward pass needs.
[[nodiscard]] SavedExperts experts_hidden(Ops& op, const Experts& w, const Tensor& x,
                                          const Routes& routes);
/// Each token's Σ gate · expert(x), plus `addend` if there is one. `saved` is from
/// `experts_hidden`.
[[nodiscard]] Tensor experts_output(Ops& op, const Experts& w, const Tensor& x,
                                    const Routes& routes, const Tensor& addend,
                                    SavedExperts& saved);

/// The gradients of the experts' inputs. Those of x are still to be added up by CombineRows.
struct ExpertGradients {
  Tensor dx_rows, dgates, dspread;
};

/// Fills the gradients of the experts' parameters, and frees `saved` on the way.
[[nodiscard]] ExpertGradients experts_backward(Ops& op, const Experts& w, const Tensor& dy,
                                               const Tensor& x, const Routes& routes,
                                               SavedExperts& saved);

}  // namespace kiln
