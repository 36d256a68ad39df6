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

/// x · Aᵀ
Tensor low_rank_of(Ops& op, const Tensor& x, const Adapter& w) {
  Tensor low_rank = op.like(x, w.a.value.rows());
  op.run(Matmul{x, w.a.value, {}, low_rank});
  return low_rank;
}

/// scale · B, with a row for each of the layer's outputs, and zeros where it has no adapter.
Tensor scaled_b(Ops& op, const Adapter& w, int64_t outputs) {
  Tensor b = op.allocate({outputs, w.a.value.rows()}, w.b.value.dtype());
  op.run(BlockDiagonal{w.b.value, b, w.outputs, w.scale});
  return b;
}

}  // namespace

LowRankTerm adapter_term(Ops& op, MatmulInput& x, const Adapter& w, int64_t outputs) {
  if (!w) return {};
  x.low_rank = low_rank_of(op, adapter_input(op, x.plain, w), w);
  return {x.low_rank, scaled_b(op, w, outputs)};
}

LowRankTerm adapter_term_backward(Ops& op, const Tensor& dy, const Adapter& w) {
  if (!w) return {};
  const Tensor dlow_rank = op.like(dy, w.a.value.rows());
  op.run(MatmulInputGrad{dy, scaled_b(op, w, dy.cols()), dlow_rank});
  return {dlow_rank, w.a.value};
}

void adapter_grads(Ops& op, const Tensor& dy, const LowRankTerm& term, const MatmulInput& x,
                   const Adapter& w) {
  const bool accumulate = op.pass().accumulate;
  const Tensor input = adapter_input(op, x.plain, w);
  // Recomputation may have dropped the forward pass's product.
  const Tensor low_rank = x.low_rank ? x.low_rank : low_rank_of(op, input, w);
  const Tensor db = op.allocate({dy.cols(), low_rank.cols()}, DType::kF32);
  Executor& executor = op.executor();
  executor.run_on_side_stream(MatmulWeightGrad{dy, low_rank, db});
  executor.run_on_side_stream(BlockDiagonalBackward{db, w.b.grad, w.outputs, w.scale, accumulate});
  executor.run_on_side_stream(MatmulWeightGrad{term.left, input, w.a.grad, accumulate});
}

}  // namespace kiln
