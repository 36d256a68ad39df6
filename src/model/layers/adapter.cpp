#include "model/layers/adapter.h"

#include "ops/matmul.h"

namespace kiln {
namespace {

/// The adapter's input after dropout. The forward and the backward pass get the same.
Tensor adapter_input(Ops& op, const Tensor& x, const Adapter& w) {
  if (!op.pass().training || w.dropout == 0) return x;
  Tensor kept = op.like(x);
  op.run(Dropout{x, kept, op.dropout_at(w.dropout_site, w.dropout)});
  return kept;
}

/// x · Aᵀ, after any dropout. It fills `cast` from x, if there is one.
Tensor low_rank_of(Ops& op, const Tensor& x, const Adapter& w, const Fp8Tensor& cast = {}) {
  Tensor low_rank = op.like(x, w.a.value.rows());
  const AdapterForward forward{adapter_input(op, x, w), w.a.value, low_rank, cast};
  if (cast) {
    op.run_casting(forward, cast);
  } else if (w.base_is_in_fp8 && op.pass().training) {
    op.run(forward);  // A plain matmul is faster, but recomputation must give the same bits.
  } else {
    op.run(Matmul{forward.x, forward.a, {}, low_rank});
  }
  return low_rank;
}

}  // namespace

LowRankTerm adapter_term(Ops& op, MatmulInput& x, const Adapter& w, int64_t outputs,
                         const Fp8Tensor& cast) {
  const bool reads_x = w && w.dropout == 0;
  if (cast && !reads_x) op.run_casting(Fp8Cast{x.plain, cast}, cast);
  if (!w) return {};
  x.low_rank = low_rank_of(op, x.plain, w, reads_x ? cast : Fp8Tensor());
  // scale · B, with a row for each of the layer's outputs, and zeros where it has no adapter.
  const Tensor b = op.allocate({outputs, w.a.value.rows()}, w.b.value.dtype());
  op.run(BlockDiagonal{w.b.value, b, w.outputs, w.scale});
  return {x.low_rank, b};
}

LowRankTerm adapter_term_backward(Ops& op, const Tensor& dy, const MatmulInput& x, const Adapter& w,
                                  const Fp8Tensor& cast) {
  // Recomputation may have dropped the forward pass's product.
  const Tensor low_rank = x.low_rank ? x.low_rank : low_rank_of(op, x.plain, w);
  const AdapterBackward backward{dy,       low_rank,  w.b.value, op.like(low_rank),
                                 w.b.grad, w.outputs, w.scale,   op.pass().accumulate,
                                 cast};
  cast ? op.run_casting(backward, cast) : op.run(backward);
  return {backward.dlow_rank, w.a.value};
}

void adapter_a_grad(Ops& op, const LowRankTerm& term, const Tensor& x, const Adapter& w) {
  op.executor().run_on_side_stream(
      MatmulWeightGrad{term.left, adapter_input(op, x, w), w.a.grad, op.pass().accumulate});
}

}  // namespace kiln
