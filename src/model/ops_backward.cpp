// The part of Ops that forms gradients.

#include "model/ops.h"
#include "ops/attention.h"
#include "ops/gelu.h"
#include "ops/matmul.h"
#include "ops/qk_norm.h"

namespace kiln {

MatmulInput Ops::output_grad(const Tensor& dy, const Linear& source) {
  if (source.bias.grad)
    executor_.run_on_side_stream(BiasGrad{dy, source.bias.grad, pass_.accumulate});
  return in_fp8(source.fp8) ? MatmulInput({}, cast_to_fp8(dy, source.fp8, Fp8State::kOutputGrad))
                            : dy;
}

Residual Ops::add_norm_backward(const Residual& d, const Normed& saved, const Norm& w,
                                const BranchSource& source) {
  const Tensor dx = like(saved.x);
  LayerNormBackward op{.dy = d.branch.plain,
                       .dskip = d.skip,
                       .x = saved.x,
                       .mean = saved.mean,
                       .rstd = saved.rstd,
                       .weight = w.weight.value,
                       .dx = dx,
                       .dweight = w.weight.grad,
                       .dbias = w.bias.grad,
                       .rms = w.rms,
                       .accumulate = pass_.accumulate};
  if (source.linear == nullptr) {
    run(op);
    return {dx, dx};
  }
  const Linear& linear = *source.linear;
  if (pass_.dropout > 0) {
    run(op);
    const Tensor masked = like(dx);
    run(Dropout{dx, masked, dropout_at(source.dropout_site)});
    return {dx, output_grad(masked, linear)};
  }
  // With no dropout the branch's gradient is the stream's, so its sums and cast come for free.
  op.dx_bias = linear.bias.grad;
  const Fp8Tensor cast = in_fp8(linear.fp8)
                             ? allocate_cast(dx.shape(), linear.fp8, Fp8State::kOutputGrad)
                             : Fp8Tensor();
  cast ? run_casting(Fp8LayerNormBackward{op, cast}, cast) : run(op);
  return {dx, {dx, cast}};
}

Tensor Ops::linear_backward(const MatmulInput& dy, const MatmulInput& x, const Linear& w) {
  if (w.is_lora_base) return lora_linear_backward(dy.plain, x, w);
  Tensor dx = output_for(dy, w.weight.value.cols(), w.weight.value.dtype());
  if (in_fp8(w.fp8)) {
    run(Fp8Matmul{backward_product(dy.cast, x.cast, w), {}, dx});
    return dx;
  }
  if (w.weight.grad)
    executor_.run_on_side_stream(
        MatmulWeightGrad{dy.plain, x.plain, w.weight.grad, pass_.accumulate});
  run(MatmulInputGrad{dy.plain, w.weight.value, dx});
  return dx;
}

MatmulInput Ops::activation_linear_backward(const MatmulInput& dy, const Activated& saved,
                                            const Block& w) {
  if (w.gated) return swiglu_linear_backward(dy, saved, w);
  if (w.down.is_lora_base) {
    const Tensor dpre = linear_backward(dy, saved.y, w.down);
    run(GeluBackward{dpre, saved.pre, dpre});
    return dpre;
  }
  if (in_fp8(w.down.fp8)) {
    const Fp8Tensor dpre = allocate_cast(saved.pre.shape(), w.up.fp8, Fp8State::kOutputGrad);
    run_casting(Fp8MatmulGeluBackward{backward_product(dy.cast, saved.y.cast, w.down), saved.pre,
                                      w.up.bias.grad, dpre, pass_.accumulate},
                dpre);
    return {{}, dpre};
  }
  const Tensor dpre = like(saved.pre);
  if (w.down.weight.grad)
    executor_.run_on_side_stream(
        MatmulWeightGrad{dy.plain, saved.y.plain, w.down.weight.grad, pass_.accumulate});
  run(MatmulGeluBackward{dy.plain, w.down.weight.value, saved.pre, dpre, w.up.bias.grad,
                         pass_.accumulate});
  return dpre;
}

MatmulInput Ops::attention_backward(const Tensor& dy, const HeadsNormed& qkv, const Attended& saved,
                                    const Block& w, const Batch& batch, int64_t dropout_site) {
  AttentionBackward op{.dy = dy,
                       .qkv = qkv.y,
                       .sequence_starts = batch.sequence_starts,
                       .y = saved.y.plain,
                       .lse = saved.lse,
                       .shape = shape_for(qkv.y, w.attention),
                       .dropout = dropout_at(dropout_site),
                       .accumulate = pass_.accumulate};
  // Where attention follows the linear layer directly, it fills that layer's bias gradient and
  // cast.
  const bool follows_linear = !w.rotary.frequencies && !qkv.x;
  if (follows_linear) op.dbias = w.qkv.bias.grad;
  if (follows_linear && in_fp8(w.qkv.fp8)) {
    const Fp8Tensor cast = allocate_cast(qkv.y.shape(), w.qkv.fp8, Fp8State::kOutputGrad);
    run_casting(Fp8AttentionBackward{op, cast}, cast);
    return {{}, cast};
  }
  op.dqkv = like(qkv.y);
  run(op);
  if (follows_linear) return op.dqkv;

  rope(op.dqkv, w, batch, true);
  if (!qkv.x) return output_grad(op.dqkv, w.qkv);
  const Tensor dx = like(qkv.x);
  run(QkNormBackward{.dy = op.dqkv,
                     .qkv = qkv.x,
                     .rstd = qkv.rstd,
                     .q_weight = w.q_norm.weight.value,
                     .k_weight = w.k_norm.weight.value,
                     .dqkv = dx,
                     .dq_weight = w.q_norm.weight.grad,
                     .dk_weight = w.k_norm.weight.grad,
                     .shape = w.attention.without_window(),
                     .accumulate = pass_.accumulate});
  return output_grad(dx, w.qkv);
}

}  // namespace kiln
