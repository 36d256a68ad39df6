// The part of Ops for the gated MLP. In training, SwiGLU is fused with the matmul before it, and
// its gradient with the matmul after it.

#include "model/ops.h"
#include "ops/matmul.h"

namespace kiln {

Activated Ops::linear_swiglu(MatmulInput& x, const Linear& w) {
  const int64_t width = w.shape()[0] / 2;
  if (!pass_.training || w.bias.value) {
    const Tensor pre = linear(x, w);
    const Tensor y = like(pre, width);
    run(Swiglu{pre, y});
    return {pre, in_fp8(w.fp8) ? MatmulInput({}, cast_to_fp8(y, w.fp8, Fp8State::kOutput)) : y};
  }
  if (in_fp8(w.fp8)) {
    const Tensor pre = output_for(x, 2 * width, w.weight.value.dtype());
    const Fp8Tensor y = allocate_cast(pre.shape().with(-1, width), w.fp8, Fp8State::kOutput);
    run_casting(Fp8MatmulSwiglu{forward_product(x, w), {}, pre, {}, y}, y);
    return {pre, {{}, y}};
  }
  const Tensor pre = like(x.plain, 2 * width);
  const Tensor y = like(pre, width);
  const LowRankTerm term = adapter_term(x, w);
  in_fp8(w.base_fp8) ? run(Fp8MatmulSwiglu{frozen_product(x.plain, w, false), term, pre, y, {}})
                     : run(MatmulSwiglu{x.plain, base_weight(w), term, pre, y});
  return {pre, y};
}

MatmulInput Ops::swiglu_linear_backward(const MatmulInput& dy, const Activated& saved,
                                        const Block& w) {
  const Linear& down = w.down;
  const Tensor& pre = saved.pre;
  if (in_fp8(down.fp8) && !w.up.bias.grad) {
    const Fp8Tensor dpre = allocate_cast(pre.shape(), w.up.fp8, Fp8State::kOutputGrad);
    run_casting(
        Fp8MatmulSwigluBackward{
            backward_product(dy.cast, saved.y.cast, down), {}, pre, {}, {}, dpre},
        dpre);
    return {{}, dpre};
  }
  // The block has dropped y, unless it has just recomputed it or keeps it in FP8.
  MatmulInput y = saved.y;
  const Tensor y_again = y ? Tensor() : (y.plain = like(pre, pre.cols() / 2));
  const Tensor dpre = like(pre);
  // An adapter's dropout comes between its term and the sum.
  if (in_fp8(down.fp8) || down.adapter.dropout > 0) {
    if (y_again) run(Swiglu{pre, y_again});
    run(SwigluBackward{linear_backward(dy, y, down), pre, dpre});
    return output_grad(dpre, w.up);
  }
  const LowRankTerm term = adapter_term_backward(dy.plain, down);
  in_fp8(down.base_fp8)
      ? run(Fp8MatmulSwigluBackward{
            frozen_product(dy.plain, down, true), term, pre, dpre, y_again, {}})
      : run(MatmulSwigluBackward{dy.plain, base_weight(down), term, pre, dpre, y_again});
  if (term) adapter_grads(dy.plain, term, y, down);
  if (down.weight.grad)
    executor_.run_on_side_stream(
        MatmulWeightGrad{dy.plain, y.plain, down.weight.grad, pass_.accumulate});
  return output_grad(dpre, w.up);
}

}  // namespace kiln
