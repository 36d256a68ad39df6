#include "model/layers/mixture.h"
#include "ops/decode_experts.h"
#include "ops/gate_rows.h"
#include "ops/scale_add.h"

namespace kiln {
namespace {

/// Whether one op does the experts' work. It takes neither adapters nor quantised matrices.
bool decodes_at_once(const Ops& op, const Mixture& w) {
  const Experts& experts = w.experts;
  return op.pass().decoding && !experts.up.matrix.quantized && !experts.up.adapter &&
         !experts.down.adapter;
}

/// The shared MLP's part of the result, or nothing.
Tensor shared_part(Ops& op, const Mixture& w, MatmulInput& x, SavedMixture& s) {
  if (w.after_shared) {
    s.after_shared = add_norm_now(op, {mlp(op, w.shared, x, s.shared)}, w.after_shared);
    return std::exchange(s.after_shared.y, {}).plain;
  }
  if (!w.shared_gate.value) return {};
  s.shared_y = mlp(op, w.shared, x, s.shared);
  s.shared_logits = head_logits(op, x, w.shared_gate.value);
  Tensor y = op.like(s.shared_y);
  op.run(GateRows{s.shared_y, s.shared_logits, y});
  return y;
}

/// The router's matmul runs any deferred norm of x. The experts then norm the sum that it leaves.
Tensor decode_experts(Ops& op, const Mixture& w, const MatmulInput& router_input, const Normed& x,
                      const Tensor& addend) {
  const Tensor logits = head_logits(op, router_input, w.router.weight.value).matrix();
  const LayerNorm norm = x.y.deferred_norm.value_or(LayerNorm());
  const Experts& experts = w.experts;
  Tensor y = op.like(x.x);
  op.run(DecodeExperts{norm.weight ? x.x : x.y.plain, norm.weight, logits,
                       experts.up.matrix.weight.value, experts.up.bias.value,
                       experts.down.matrix.weight.value, experts.down.bias.value, addend, y,
                       w.router.rule(), experts.glu, w.router.picks, norm.epsilon});
  return y;
}

void route_to_hidden(Ops& op, const Mixture& w, const MatmulInput& router_input, const Tensor& x,
                     SavedMixture& s) {
  s.routes = route(op, w.router, router_input, op.pass().training && w.experts.down.bias.value);
  s.experts = experts_hidden(op, w.experts, x, s.routes);
}

Tensor routed_part(Ops& op, const Mixture& w, const MatmulInput& router_input, const Normed& x,
                   const Tensor& addend, SavedMixture& s) {
  if (decodes_at_once(op, w)) return decode_experts(op, w, router_input, x, addend);
  route_to_hidden(op, w, router_input, x.y.plain, s);
  return experts_output(op, w.experts, x.y.plain, s.routes, addend, s.experts);
}

Tensor combined(Ops& op, const Tensor& rows, const Routes& routes, const Tensor& addend,
                const Tensor& like) {
  Tensor sum = op.like(like);
  op.run(CombineRows{rows, routes.places, addend, sum});
  return sum;
}

/// For a mixture with norms of its own.
void normed_backward(Ops& op, const Mixture& w, Residual& d, const Normed& x,
                     const Balance& balance, SavedMixture& s) {
  const auto through = [&](const Norm& norm, const Normed& saved, const Residual& grad) {
    return add_norm_backward(op, grad, saved, norm, {}).skip;
  };
  const Tensor dy = d.branch.plain;
  const Tensor& input = s.experts_input.y.plain;
  const ExpertGradients rows =
      experts_backward(op, w.experts, through(w.after_experts, s.after_experts, {{}, dy}), input,
                       s.routes, s.experts);
  d.skip = through(w.experts_norm, s.experts_input,
                   {d.skip, combined(op, rows.dx_rows, s.routes, {}, input)});
  d.skip = through(
      w.router_norm, s.router_input,
      {d.skip, route_backward(op, w.router, rows, s.router_input.y.plain, s.routes, balance)});
  d.branch = through(w.after_shared, s.after_shared, {{}, dy});
  mlp_backward(op, w.shared, d.branch, x.y, s.shared);
}

/// Adds the gated shared MLP's gradient to `dx`.
void gated_backward(Ops& op, const Mixture& w, const Tensor& dy, const MatmulInput& x,
                    const Tensor& dx, SavedMixture& s) {
  MatmulInput d = op.like(dy);
  const Tensor dlogits = op.like(dy, 1);
  op.run(GateRowsBackward{dy, s.shared_y, s.shared_logits, d.plain, dlogits});
  mlp_backward(op, w.shared, d, x, s.shared);
  for (const Tensor& part : {d.plain, linear_backward(op, dlogits, x, {.matrix = {w.shared_gate}})})
    op.run(ScaleAdd{.x = part, .addend = dx, .y = dx});
}

}  // namespace

Tensor mixture(Ops& op, const Mixture& w, Normed& x, SavedMixture& saved) {
  if (!decodes_at_once(op, w)) {
    run_deferred_norms(op, x.y);
    x.y.deferred_norm.reset();
  }
  const Tensor shared = shared_part(op, w, x.y, saved);
  if (!w.experts_norm) return routed_part(op, w, x.y, x, shared, saved);
  saved.router_input = add_norm_now(op, {x.x}, w.router_norm);
  saved.experts_input = add_norm_now(op, {x.x}, w.experts_norm);
  const Tensor routed = routed_part(op, w, saved.router_input.y, saved.experts_input, {}, saved);
  Residual sum = norm_add(op, routed, shared, w.after_experts, {}, saved.after_experts);
  run_deferred_norms(op, sum.branch);
  return sum.skip;
}

SavedMixture mixture_hidden(Ops& op, const Mixture& w, Normed& x) {
  SavedMixture saved;
  if (w.after_experts) {
    std::ignore = mixture(op, w, x, saved);
  } else {
    shared_part(op, w, x.y, saved);
    route_to_hidden(op, w, x.y, x.y.plain, saved);
  }
  return saved;
}

void mixture_backward(Ops& op, const Mixture& w, Residual& d, const Normed& x,
                      const Balance& balance, SavedMixture& saved) {
  if (w.after_experts) {
    normed_backward(op, w, d, x, balance, saved);
  } else {
    const Tensor dy = d.branch.plain;
    const ExpertGradients rows =
        experts_backward(op, w.experts, dy, x.y.plain, saved.routes, saved.experts);
    const Tensor of_router = route_backward(op, w.router, rows, x.y.plain, saved.routes, balance);
    if (w.shared_gate.value) gated_backward(op, w, dy, x.y, of_router, saved);
    d.branch = combined(op, rows.dx_rows, saved.routes, of_router, dy);
  }
  saved = {};
}

}  // namespace kiln
