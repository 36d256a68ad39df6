// An activation is fused with the matmul before it, and its gradient with the matmul after it.

#include "model/layers/mlp.h"

#include "ops/gelu.h"
#include "ops/matmul.h"
#include "ops/swiglu.h"

namespace kiln {
namespace {

SavedMlp up_gelu(Ops& op, const Linear& up, MatmulInput& x) {
  if (up.is_base) {
    const Tensor pre = linear(op, x, up);
    const Tensor y = op.like(pre);
    op.run(Gelu{pre, y});
    return {pre, y};
  }
  const Matrix& matrix = up.matrix;
  const Tensor pre =
      op.output_for(x, up.outputs(), (x.plain ? x.plain : matrix.weight.value).dtype());
  if (op.in_fp8(matrix.fp8)) {
    const Fp8Tensor y = op.allocate_cast(pre.shape(), matrix.fp8, Fp8State::kOutput);
    op.run_casting(Fp8MatmulGelu{forward_product(op, x, matrix), up.bias.value, pre, y}, y);
    return {pre, {{}, y}};
  }
  const Tensor y = op.like(pre);
  op.run(MatmulGelu{x.plain, matrix.weight.value, up.bias.value, pre, y});
  return {pre, y};
}

MatmulInput down_gelu_backward(Ops& op, const Mlp& w, const MatmulInput& dy, const SavedMlp& s) {
  const Matrix& down = w.down.matrix;
  const bool accumulate = op.pass().accumulate;
  if (w.down.is_base) {
    const Tensor dpre = linear_backward(op, dy, s.hidden, w.down);
    op.run(GeluBackward{dpre, s.pre, dpre});
    return dpre;
  }
  if (op.in_fp8(down.fp8)) {
    const Fp8Tensor dpre = op.allocate_cast(s.pre.shape(), w.up.matrix.fp8, Fp8State::kOutputGrad);
    op.run_casting(Fp8MatmulGeluBackward{backward_product(op, dy.cast, s.hidden.cast, down), s.pre,
                                         w.up.bias.grad, dpre, accumulate},
                   dpre);
    return {{}, dpre};
  }
  const Tensor dpre = op.like(s.pre);
  weight_grad(op, down, dy.plain, s.hidden.plain);
  op.run(MatmulGeluBackward{dy.plain, down.weight.value, s.pre, dpre, w.up.bias.grad, accumulate});
  return dpre;
}

SavedMlp up_swiglu(Ops& op, const Linear& up, MatmulInput& x, bool gelu) {
  const int64_t width = up.outputs() / 2;
  const Fp8State fp8 = up.fused_fp8();
  if (multiplies_codes(op, up.matrix) || up.bias.value) {
    const Tensor pre = linear(op, x, up);
    const Tensor y = op.like(pre, width);
    op.run(Swiglu{pre, y, gelu});
    return {pre, op.in_fp8(fp8) ? MatmulInput({}, op.cast_to_fp8(y, fp8, Fp8State::kOutput)) : y};
  }
  if (op.in_fp8(fp8)) {
    const Tensor pre = op.output_for(x, 2 * width, up.matrix.weight.value.dtype());
    const Fp8Tensor y = op.allocate_cast(pre.shape().with(-1, width), fp8, Fp8State::kOutput);
    op.run_casting(Fp8MatmulSwiglu{forward_product(op, x, up.matrix), {}, pre, {}, y, gelu}, y);
    return {pre, {{}, y}};
  }
  const Tensor pre = op.like(x.plain, 2 * width);
  const Tensor y = op.like(pre, width);
  const auto [term, product] = output_factors(op, x, up);
  product.a ? op.run(Fp8MatmulSwiglu{product, term, pre, y, {}, gelu})
            : op.run(MatmulSwiglu{x.plain, dequantized(op, up.matrix), term, pre, y, gelu});
  return {pre, y};
}

MatmulInput down_swiglu_backward(Ops& op, const Mlp& w, const MatmulInput& dy, const SavedMlp& s) {
  const Linear& down = w.down;
  const Tensor& pre = s.pre;
  const bool gelu = w.activation == Activation::kGeglu;
  const bool fuses_casts = op.in_fp8(down.fused_fp8());
  if (fuses_casts && !w.up.bias.grad) {
    const Fp8Tensor dpre = op.allocate_cast(pre.shape(), w.up.matrix.fp8, Fp8State::kOutputGrad);
    op.run_casting(
        Fp8MatmulSwigluBackward{
            backward_product(op, dy.cast, s.hidden.cast, down.matrix), {}, pre, {}, {}, dpre, gelu},
        dpre);
    return {{}, dpre};
  }
  // `mlp` has dropped the hidden layer, unless it was just recomputed or is kept in FP8.
  MatmulInput y = s.hidden;
  const Tensor y_again = y ? Tensor() : (y.plain = op.like(pre, pre.cols() / 2));
  // `pre` is a block's largest tensor, so with LoRA its gradient overwrites it. Otherwise it stays,
  // since the library's graphed layers may run several backward passes after one forward pass.
  const Tensor dpre = down.is_base ? pre : op.like(pre);
  // An adapter's dropout comes between its term and the sum, so no kernel can fuse the two.
  if (fuses_casts || down.adapter.dropout > 0) {
    if (y_again) op.run(Swiglu{pre, y_again, gelu});
    op.run(SwigluBackward{linear_backward(op, dy, y, down), pre, dpre, {}, gelu});
    return output_grad(op, dpre, w.up);
  }
  const auto [term, product] = input_grad_factors(op, dy.plain, y, down);
  product.a ? op.run(Fp8MatmulSwigluBackward{product, term, pre, dpre, y_again, {}, gelu})
            : op.run(MatmulSwigluBackward{dy.plain, dequantized(op, down.matrix), term, pre, dpre,
                                          y_again, gelu});
  if (term) adapter_a_grad(op, term, y.plain, down.adapter);
  weight_grad(op, down.matrix, dy.plain, y.plain);
  return output_grad(op, dpre, w.up);
}

}  // namespace

SavedMlp mlp_hidden(Ops& op, const Mlp& w, MatmulInput& x) {
  if (op.pass().generating) return {{}, decode_linear(op, x, w.up, w.activation)};
  return is_gated(w.activation) ? up_swiglu(op, w.up, x, w.activation == Activation::kGeglu)
                                : up_gelu(op, w.up, x);
}

Tensor mlp(Ops& op, const Mlp& w, MatmulInput& x, SavedMlp& saved) {
  saved = mlp_hidden(op, w, x);
  Tensor y = linear(op, saved.hidden, w.down);
  // SwiGLU's backward pass forms the hidden layer again at little cost.
  if (is_gated(w.activation)) saved.hidden.plain = {};
  return y;
}

void mlp_backward(Ops& op, const Mlp& w, MatmulInput& d, const MatmulInput& x, SavedMlp& saved) {
  d = is_gated(w.activation) ? down_swiglu_backward(op, w, d, saved)
                             : down_gelu_backward(op, w, d, saved);
  saved = {};  // This is half of the block's memory, which the rest of its backward pass can use.
  d = linear_backward(op, d, x, w.up);
}

}  // namespace kiln
