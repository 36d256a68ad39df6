#include "model/layers/experts.h"
#include "ops/expert_matmul.h"
#include "ops/matmul.h"
#include "ops/quantized_matmul.h"

namespace kiln {
namespace {

Tensor gathered(Ops& op, const Tensor& x, const Routes& routes) {
  Tensor rows = op.allocate({routes.sources.size(), x.cols()}, x.dtype());
  op.run(GatherRows{x, routes.sources, rows, routes.picks.cols()});
  return rows;
}

ExpertHidden hidden_of(const Experts& w, const Tensor& pre, const Routes& routes) {
  return {pre, w.up.bias.value, routes.picks, routes.gates, routes.sources, w.glu};
}

/// scale · x · Aᵀ, or for a gradient scale · x · B. It is empty if the adapter is.
Tensor low_rank_of(Ops& op, const Tensor& x, const Adapter& w, const Groups& groups,
                   bool is_gradient) {
  if (!w) return {};
  Tensor y = op.like(x, w.b.value.cols());
  op.run(ExpertMatmul{x, (is_gradient ? w.b : w.a).value, {}, groups, y, is_gradient, w.scale});
  return y;
}

bool multiplies_in_fp8(const Ops& op, const Linear& w, int64_t rows_of_an_expert) {
  // Each use casts the experts anew, so with 512 rows each, LoRA on an H100 is slower in FP8 than
  // in bf16. By count of bytes and FLOPs, they draw level near 1100 rows.
  constexpr int64_t kFewestRows = 2048;
  const DeviceInfo& device = op.executor().backend().info();
  const bool pays = device.has_fp8_experts && (!w.is_base || rows_of_an_expert >= kFewestRows);
  return op.in_fp8(w.matrix.fp8) && (pays || !device.is_gpu);
}

/// Through the matrix and its adapter, forward or back.
Tensor multiply(Ops& op, const Tensor& x, const Linear& w, const Tensor& low_rank,
                const Groups& groups, bool is_gradient) {
  const LowRankTerm term{low_rank, (is_gradient ? w.adapter.a : w.adapter.b).value};
  Tensor y = op.like(x, is_gradient ? w.matrix.shape()[1] : w.outputs() / groups.count());
  if (multiplies_codes(op, w.matrix)) {
    op.run(QuantizedExpertMatmul{{x, {}, term, groups, y}, w.matrix.quantized});
    return y;
  }
  multiplies_in_fp8(op, w, x.rows() / groups.count())
      ? op.run(Fp8ExpertMatmul{frozen_product(op, x, w.matrix, is_gradient), term, groups, y,
                               is_gradient})
      : op.run(ExpertMatmul{x, dequantized(op, w.matrix), term, groups, y, is_gradient});
  return y;
}

bool trains(const Linear& w) { return w.matrix.weight.grad || w.adapter; }

/// Fills the gradients of the matrix and the adapter. Those stay in the working precision under
/// FP8.
void weight_grads(Ops& op, const Linear& w, const Tensor& dy, const Tensor& dlow_rank,
                  const Tensor& x, const Tensor& low_rank, const Groups& groups) {
  const bool accumulate = op.pass().accumulate;
  if (const Tensor& grad = w.matrix.weight.grad)
    op.run(ExpertWeightGrad{dy, x, groups, grad, accumulate});
  if (!w.adapter) return;
  op.run(ExpertWeightGrad{dlow_rank, x, groups, w.adapter.a.grad, accumulate});
  // Recomputation leaves out the last product.
  op.run(ExpertWeightGrad{dy, low_rank ? low_rank : low_rank_of(op, x, w.adapter, groups, false),
                          groups, w.adapter.b.grad, accumulate});
}

/// Returns the gradient of `saved.pre`.
Tensor down_backward(Ops& op, const Experts& w, const Tensor& dy, const Routes& routes,
                     const SavedExperts& saved, const Tensor& dgates) {
  const Tensor dy_rows = gathered(op, dy, routes);
  const Tensor dlow_rank = low_rank_of(op, dy_rows, w.down.adapter, routes.groups, true);
  const Tensor dhidden = multiply(op, dy_rows, w.down, dlow_rank, routes.groups, true);
  const Tensor hidden = trains(w.down) ? op.like(dhidden) : Tensor();
  Tensor dpre = op.like(saved.pre);
  op.run(ExpertActivationBackward{dhidden, hidden_of(w, saved.pre, routes), dpre, dgates, hidden});
  weight_grads(op, w.down, dy_rows, dlow_rank, hidden, saved.low_rank_down, routes.groups);
  return dpre;
}

}  // namespace

SavedExperts experts_hidden(Ops& op, const Experts& w, const Tensor& x, const Routes& routes) {
  const Tensor rows = gathered(op, x, routes);
  const Tensor low_rank = low_rank_of(op, rows, w.up.adapter, routes.groups, false);
  return {multiply(op, rows, w.up, low_rank, routes.groups, false), low_rank, {}};
}

Tensor experts_output(Ops& op, const Experts& w, const Tensor& x, const Routes& routes,
                      const Tensor& addend, SavedExperts& saved) {
  const Tensor hidden = op.like(saved.pre, saved.pre.cols() / 2);
  op.run(ExpertActivation{hidden_of(w, saved.pre, routes), hidden});
  saved.low_rank_down = low_rank_of(op, hidden, w.down.adapter, routes.groups, false);
  Tensor y = op.like(x);
  op.run(CombineRows{multiply(op, hidden, w.down, saved.low_rank_down, routes.groups, false),
                     routes.places, addend, y,
                     GatedBias::of(w.down.bias.value, routes.picks, routes.gates)});
  return y;
}

ExpertGradients experts_backward(Ops& op, const Experts& w, const Tensor& dy, const Tensor& x,
                                 const Routes& routes, SavedExperts& saved) {
  const bool accumulate = op.pass().accumulate;
  ExpertGradients d{{}, op.like(routes.gates), {}};
  // Σ gate · bias is a matmul with the spread gates, and has that one's gradients.
  if (const Param& bias = w.down.bias; bias.value) {
    d.dspread = op.like(routes.spread);
    op.run(Matmul{dy, bias.value, {}, d.dspread});
    if (bias.grad) op.run(MatmulWeightGrad{routes.spread, dy, bias.grad, accumulate});
  }
  const Tensor dpre = down_backward(op, w, dy, routes, saved, d.dgates);
  const Tensor low_rank = std::exchange(saved, {}).low_rank_up;
  if (w.up.bias.grad) op.run(ExpertBiasGrad{dpre, routes.groups, w.up.bias.grad, accumulate});
  const Tensor dlow_rank = low_rank_of(op, dpre, w.up.adapter, routes.groups, true);
  // Gathering x again takes less time than keeping k copies of it takes memory.
  if (trains(w.up))
    weight_grads(op, w.up, dpre, dlow_rank, gathered(op, x, routes), low_rank, routes.groups);
  d.dx_rows = multiply(op, dpre, w.up, dlow_rank, routes.groups, true);
  return d;
}

}  // namespace kiln
