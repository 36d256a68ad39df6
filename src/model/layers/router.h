#pragma once

#include "model/layers/experts.h"
#include "ops/routing.h"

namespace kiln {

/// Picks each token's experts, from one logit for each of them.
struct Router {
  Param weight{}, bias{}, scales{};
  int64_t picks = 0;
  float factor = 1;
  bool renormalise = false;

  [[nodiscard]] RoutingRule rule() const { return {bias.value, scales.value, factor, renormalise}; }
};

/// With `spreads`, the routes have their `spread`.
[[nodiscard]] Routes route(Ops& op, const Router& w, const MatmulInput& x, bool spreads);
/// Fills the router's gradients, and returns that of x.
[[nodiscard]] Tensor route_backward(Ops& op, const Router& w, const ExpertGradients& d,
                                    const Tensor& x, const Routes& routes, const Balance& balance);

}  // namespace kiln
