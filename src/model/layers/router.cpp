#include "model/layers/router.h"
#include "ops/matmul.h"

namespace kiln {

Routes route(Ops& op, const Router& w, const MatmulInput& x, bool spreads) {
  const Tensor logits = head_logits(op, x, w.weight.value).matrix();
  const Shape each{logits.rows(), w.picks};
  const Groups groups = Groups::on(op.executor(), logits.cols());
  Routes routes{.probabilities = op.like(logits),
                .picks = op.allocate(each, DType::kI32),
                .gates = op.allocate(each, DType::kF32),
                .spread = spreads ? op.allocate(logits.shape(), x.plain.dtype()) : Tensor(),
                .groups = groups,
                .places = op.allocate(each, DType::kI32),
                .sources = op.allocate({groups.rows_for(each.size())}, DType::kI32)};
  op.run(Route{logits, w.rule(), routes.probabilities, routes.picks, routes.gates, routes.spread});
  op.run(GroupPicks{routes.picks, groups.starts, routes.places, routes.sources, groups.granule});
  return routes;
}

Tensor route_backward(Ops& op, const Router& w, const ExpertGradients& d, const Tensor& x,
                      const Routes& routes, const Balance& balance) {
  const Tensor dlogits = op.allocate(routes.probabilities.shape(), x.dtype());
  const Tensor scale_shares = w.scales.grad ? op.like(dlogits) : Tensor();
  op.run(RouteBackward{routes.probabilities, routes.picks, d.dgates, d.dspread, w.rule(), balance,
                       dlogits, scale_shares});
  const bool accumulate = op.pass().accumulate;
  if (w.scales.grad) op.run(BiasGrad{scale_shares, w.scales.grad, accumulate});
  if (w.bias.grad) op.run(BiasGrad{dlogits, w.bias.grad, accumulate});
  return linear_backward(op, dlogits, x, {.matrix = {w.weight}}).reshape(x.shape());
}

}  // namespace kiln
