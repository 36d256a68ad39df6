#include "model/layers/norm.h"

#include "ops/norm_add.h"
#include "ops/scale_add.h"

namespace kiln {
namespace {

Tensor sum_of(Ops& op, const Tensor& a, const Tensor& b) {
  if (!a || !b) return a ? a : b;
  Tensor sum = op.like(a);
  op.run(ScaleAdd{.x = a, .addend = b, .y = sum});
  return sum;
}

Normed add_without_norm(Ops& op, const Residual& r, const Norm& w) {
  const Tensor sum = sum_of(op, r.skip, r.branch.plain);
  MatmulInput y = sum;
  y.deferred_add = r.branch.deferred_add;
  if (!op.in_fp8(w.fp8)) return {sum, y, {}, {}};
  return {sum, {{}, op.cast_to_fp8(sum, w.fp8, Fp8State::kInput)}, {}, {}};
}

/// The gradient of the branch, from that of the sum that it was added to.
MatmulInput branch_grad(Ops& op, const Tensor& dsum, const BranchSource& source) {
  if (source.linear == nullptr) return dsum;
  if (op.pass().dropout == 0) return output_grad(op, dsum, *source.linear);
  const Tensor masked = op.like(dsum);
  op.run(Dropout{dsum, masked, op.dropout_at(source.dropout_site)});
  return output_grad(op, masked, *source.linear);
}

}  // namespace

Normed add_norm(Ops& op, const Residual& r, const Norm& w) {
  if (!w) return add_without_norm(op, r, w);
  const Tensor& branch = r.branch.plain;
  LayerNorm norm{.x = r.skip,
                 .branch = branch,
                 .weight = w.weight.value,
                 .bias = w.bias.value,
                 .sum = branch ? op.like(r.skip) : Tensor(),
                 .epsilon = w.epsilon,
                 .rms = w.rms};
  Normed n{branch ? norm.sum : r.skip, {}, {}, {}};
  if (op.pass().decoding) {
    n.y.deferred_add = r.branch.deferred_add;
    n.y.deferred_norm = norm;
    return n;
  }
  if (op.in_fp8(w.fp8)) {
    n.y.cast = op.allocate_cast(r.skip.shape(), w.fp8, Fp8State::kOutput);
  } else {
    norm.y = n.y.plain = op.like(r.skip);
  }
  if (!w.rms) norm.mean = n.mean = op.allocate({r.skip.rows()}, DType::kF32);
  norm.rstd = n.rstd = op.allocate({r.skip.rows()}, DType::kF32);
  n.y.cast ? op.run_casting(Fp8LayerNorm{norm, n.y.cast}, n.y.cast) : op.run(norm);
  return n;
}

Normed add_norm_now(Ops& op, const Residual& r, const Norm& w) {
  Normed n = add_norm(op, r, {w.weight, w.bias, {}, w.epsilon, w.rms});
  run_deferred_norms(op, n.y);
  n.y.deferred_norm.reset();
  return n;
}

Residual norm_add(Ops& op, const Tensor& x, const Tensor& skip, const Norm& w,
                  const Tensor& multiplier, Normed& saved) {
  Residual r{op.like(x)};
  saved = {x, {}, {}, op.allocate({x.rows()}, DType::kF32)};
  r.branch.deferred_add = {x, skip, w.weight.value, multiplier, r.skip, saved.rstd, w.epsilon};
  if (!op.pass().decoding) run_deferred_norms(op, r.branch);
  return r;
}

Residual add_norm_backward(Ops& op, const Residual& d, const Normed& saved, const Norm& w,
                           const BranchSource& source) {
  if (!w) {
    const Tensor dx = sum_of(op, d.skip, d.branch.plain);
    return {dx, branch_grad(op, dx, source)};
  }
  const Tensor dx = op.like(saved.x);
  LayerNormBackward backward{.dy = d.branch.plain,
                             .dskip = d.skip,
                             .x = saved.x,
                             .mean = saved.mean,
                             .rstd = saved.rstd,
                             .weight = w.weight.value,
                             .dx = dx,
                             .dweight = w.weight.grad,
                             .dbias = w.bias.grad,
                             .rms = w.rms,
                             .accumulate = op.pass().accumulate};
  if (source.linear == nullptr || op.pass().dropout > 0) {
    op.run(backward);
    return {dx, branch_grad(op, dx, source)};
  }
  // With no dropout the branch's gradient is the stream's, so its sums and cast come for free.
  backward.dx_bias = source.linear->bias.grad;
  const Fp8State fp8 = source.linear->fused_fp8();
  const Fp8Tensor cast =
      op.in_fp8(fp8) ? op.allocate_cast(dx.shape(), fp8, Fp8State::kOutputGrad) : Fp8Tensor();
  cast ? op.run_casting(Fp8LayerNormBackward{backward, cast}, cast) : op.run(backward);
  return {dx, {dx, cast}};
}

}  // namespace kiln
