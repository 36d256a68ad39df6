// The part of Ops for a LoRA model's layers: y = x · Wᵀ + scale · (x · Aᵀ) · Bᵀ, with W frozen.
// The adapter's term goes first. Its matmul then only writes the output, and the base's matmul,
// which is bound by arithmetic, reads it for free.

#include "model/ops.h"
#include "ops/dequantize.h"
#include "ops/matmul.h"

namespace kiln {

Tensor Ops::adapter_input(const Tensor& x, const Adapter& adapter) {
  if (!pass_.training || adapter.dropout == 0) return x;
  Tensor kept = like(x);
  run(Dropout{x, kept, dropout_at(adapter.dropout_site, adapter.dropout)});
  return kept;
}

Tensor Ops::low_rank_of(const Tensor& input, const Adapter& adapter) {
  Tensor low_rank = like(input, adapter.a.value.rows());
  run(Matmul{input, adapter.a.value, {}, low_rank});
  return low_rank;
}

Tensor Ops::scaled_b(const Linear& w) {
  const Adapter& adapter = w.adapter;
  Tensor b = allocate({w.shape()[0], adapter.a.value.rows()}, adapter.b.value.dtype());
  run(BlockDiagonal{adapter.b.value, b, adapter.outputs, adapter.scale});
  return b;
}

Tensor Ops::base_weight(const Linear& w) {
  const QuantizedMatrix& matrix = w.quantized;
  if (!matrix) return w.weight.value;
  Tensor weight = allocate(matrix.shape, matrix.scales.dtype());
  run(Dequantize{matrix.codes, matrix.scales, weight, matrix.is_fp8()});
  return weight;
}

LowRankTerm Ops::adapter_term(MatmulInput& x, const Linear& w) {
  if (!w.adapter) return {};
  x.low_rank = low_rank_of(adapter_input(x.plain, w.adapter), w.adapter);
  return {x.low_rank, scaled_b(w)};
}

LowRankTerm Ops::adapter_term_backward(const Tensor& dy, const Linear& w) {
  if (!w.adapter) return {};
  const Tensor dlow_rank = like(dy, w.adapter.a.value.rows());
  run(MatmulInputGrad{dy, scaled_b(w), dlow_rank});
  return {dlow_rank, w.adapter.a.value};
}

void Ops::adapter_grads(const Tensor& dy, const LowRankTerm& term, const MatmulInput& x,
                        const Linear& w) {
  const Adapter& adapter = w.adapter;
  const Tensor input = adapter_input(x.plain, adapter);
  // Recomputation may have dropped it.
  const Tensor low_rank = x.low_rank ? x.low_rank : low_rank_of(input, adapter);
  const Tensor db = allocate({dy.cols(), low_rank.cols()}, DType::kF32);
  executor_.run_on_side_stream(MatmulWeightGrad{dy, low_rank, db});
  executor_.run_on_side_stream(
      BlockDiagonalBackward{db, adapter.b.grad, adapter.outputs, adapter.scale, pass_.accumulate});
  executor_.run_on_side_stream(
      MatmulWeightGrad{term.left, input, adapter.a.grad, pass_.accumulate});
}

Tensor Ops::lora_linear(MatmulInput& x, const Linear& w) {
  if (x.deferred_norm) {
    LayerNorm norm = *x.deferred_norm;
    norm.y = x.plain = like(norm.x);
    if (!norm.rms) norm.mean = allocate({norm.x.rows()}, DType::kF32);
    norm.rstd = allocate({norm.x.rows()}, DType::kF32);
    run(norm);
  }
  Tensor y = like(x.plain, w.shape()[0]);
  const bool adapted = static_cast<bool>(w.adapter);
  if (const LowRankTerm term = adapter_term(x, w)) run(Matmul{term.left, term.right, {}, y});
  in_fp8(w.base_fp8) ? run(Fp8Matmul{frozen_product(x.plain, w, false), w.bias.value, y, adapted})
                     : run(Matmul{x.plain, base_weight(w), w.bias.value, y, adapted});
  return y;
}

Tensor Ops::lora_linear_backward(const Tensor& dy, const MatmulInput& x, const Linear& w) {
  const Adapter& adapter = w.adapter;
  const bool adapted = static_cast<bool>(adapter);
  Tensor dx = like(x.plain);
  if (const LowRankTerm term = adapter_term_backward(dy, w)) {
    run(MatmulInputGrad{term.left, term.right, dx});
    if (adapter.dropout > 0)
      run(Dropout{dx, dx, dropout_at(adapter.dropout_site, adapter.dropout)});
    adapter_grads(dy, term, x, w);
  }
  in_fp8(w.base_fp8) ? run(Fp8Matmul{frozen_product(dy, w, true), {}, dx, adapted})
                     : run(MatmulInputGrad{dy, base_weight(w), dx, adapted});
  return dx;
}

}  // namespace kiln
