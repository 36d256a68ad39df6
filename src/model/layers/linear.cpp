#include "model/layers/linear.h"

#include "ops/decode.h"
#include "ops/matmul.h"

namespace kiln {
namespace {

DecodeAdapter decode_adapter(const Ops& op, const Linear& w) {
  if (const Adapter& own = w.adapter) return {own.a.value, own.b.value, own.outputs, own.scale};
  if (!op.pass().adapters || !w.stacked.a) return {};
  return {w.stacked.a, w.stacked.b, {}, 1, op.pass().adapters, w.stacked.owners};
}

DecodeMatmul decode_matmul(Ops& op, const MatmulInput& x, const Linear& w, DType dtype,
                           std::optional<Activation> activation) {
  const LayerNorm norm = x.deferred_norm.value_or(LayerNorm{.x = x.plain});
  const bool gated = activation && is_gated(*activation);
  DecodeMatmul matmul{norm.x,
                      norm.branch,
                      norm.sum,
                      op.output_for(x, w.outputs() / (gated ? 2 : 1), dtype),
                      {norm.weight, norm.bias, w.matrix.weight.value, w.bias.value, norm.epsilon,
                       norm.rms, activation && activation != Activation::kSwiglu, gated}};
  if (const std::optional<NormAdd>& add = x.deferred_add)
    matmul = {add->skip, add->x,       add->y,
              matmul.y,  matmul.layer, {add->weight, add->multiplier, add->epsilon}};
  matmul.quantized = w.matrix.quantized;
  matmul.adapter = decode_adapter(op, w);
  return matmul;
}

Tensor base_linear(Ops& op, MatmulInput& x, const Linear& w) {
  Tensor y = op.like(x.plain, w.outputs());
  const Tensor& bias = w.bias.value;
  const auto [term, product] = output_factors(op, x, w);
  if (product.a) {
    term ? op.run(Fp8AdaptedMatmul{product, term, bias, y}) : op.run(Fp8Matmul{product, bias, y});
  } else if (term && !multiplies_codes(op, w.matrix)) {
    op.run(AdaptedMatmul{x.plain, dequantized(op, w.matrix), term, bias, y});
  } else {
    if (term) op.run(Matmul{term.left, term.right, {}, y});
    multiply(op, x.plain, w.matrix, bias, y, static_cast<bool>(term));
  }
  return y;
}

Tensor base_linear_backward(Ops& op, const Tensor& dy, const MatmulInput& x, const Linear& w) {
  const Adapter& adapter = w.adapter;
  const bool adapted = static_cast<bool>(adapter);
  if (w.skips_dx) {
    if (adapted)
      adapter_a_grad(op, adapter_term_backward(op, dy, x, adapter, {}), x.plain, adapter);
    return {};
  }
  Tensor dx = op.like(x.plain);
  const auto [term, product] = input_grad_factors(op, dy, x, w);
  if (adapted) adapter_a_grad(op, term, x.plain, adapter);
  if (adapted && adapter.dropout == 0) {
    product.a ? op.run(Fp8AdaptedMatmul{product, term, {}, dx, true})
              : op.run(AdaptedMatmul{dy, dequantized(op, w.matrix), term, {}, dx, true});
    return dx;
  }
  if (adapted) {  // Its dropout comes between its term and the sum.
    op.run(MatmulInputGrad{term.left, term.right, dx});
    op.run(Dropout{dx, dx, op.dropout_at(adapter.dropout_site, adapter.dropout)});
  }
  product.a ? op.run(Fp8Matmul{product, {}, dx, adapted})
            : op.run(MatmulInputGrad{dy, dequantized(op, w.matrix), dx, adapted});
  return dx;
}

}  // namespace

MatmulFactors output_factors(Ops& op, MatmulInput& x, const Linear& w) {
  const bool in_fp8 = op.in_fp8(w.matrix.fp8);
  const Fp8Tensor cast = in_fp8 ? frozen_operand(op, x.plain, w.matrix, false) : Fp8Tensor();
  return {adapter_term(op, x, w.adapter, w.outputs(), cast),
          in_fp8 ? frozen_product(op, cast, w.matrix, false) : Fp8Product()};
}

MatmulFactors input_grad_factors(Ops& op, const Tensor& dy, const MatmulInput& x, const Linear& w) {
  const bool in_fp8 = op.in_fp8(w.matrix.fp8);
  if (!w.adapter) return {{}, in_fp8 ? frozen_product(op, dy, w.matrix, true) : Fp8Product()};
  const Fp8Tensor cast = in_fp8 ? frozen_operand(op, dy, w.matrix, true) : Fp8Tensor();
  return {adapter_term_backward(op, dy, x, w.adapter, cast),
          in_fp8 ? frozen_product(op, cast, w.matrix, true) : Fp8Product()};
}

Tensor linear(Ops& op, MatmulInput& x, const Linear& w) {
  if (op.pass().generating) return decode_linear(op, x, w, std::nullopt);
  if (w.is_base) return base_linear(op, x, w);
  const Tensor& weight = w.matrix.weight.value;
  // The weight may be narrower than the working precision, so it only tells for an input in FP8.
  Tensor y = op.output_for(x, w.outputs(), (x.plain ? x.plain : weight).dtype());
  op.in_fp8(w.matrix.fp8) ? op.run(Fp8Matmul{forward_product(op, x, w.matrix), w.bias.value, y})
                          : op.run(Matmul{x.plain, weight, w.bias.value, y});
  return y;
}

Tensor linear_backward(Ops& op, const MatmulInput& dy, const MatmulInput& x, const Linear& w) {
  if (w.is_base) return base_linear_backward(op, dy.plain, x, w);
  const Tensor& weight = w.matrix.weight.value;
  Tensor dx = op.output_for(dy, weight.cols(), weight.dtype());
  if (op.in_fp8(w.matrix.fp8)) {
    op.run(Fp8Matmul{backward_product(op, dy.cast, x.cast, w.matrix), {}, dx});
    return dx;
  }
  weight_grad(op, w.matrix, dy.plain, x.plain);
  op.run(MatmulInputGrad{dy.plain, weight, dx});
  return dx;
}

MatmulInput output_grad(Ops& op, const Tensor& dy, const Linear& source) {
  if (source.bias.grad)
    op.executor().run_on_side_stream(BiasGrad{dy, source.bias.grad, op.pass().accumulate});
  const Fp8State fp8 = source.fused_fp8();
  return op.in_fp8(fp8) ? MatmulInput({}, op.cast_to_fp8(dy, fp8, Fp8State::kOutputGrad)) : dy;
}

Tensor decode_linear(Ops& op, const MatmulInput& x, const Linear& w,
                     std::optional<Activation> activation, const Tensor& factors,
                     int64_t first_factor) {
  DecodeMatmul matmul =
      decode_matmul(op, x, w, (x.deferred_norm ? x.deferred_norm->x : x.plain).dtype(), activation);
  matmul.factors = factors;
  matmul.first_factor = first_factor;
  op.run(matmul);
  return matmul.y;
}

void run_deferred_norms(Ops& op, MatmulInput& x) {
  if (const std::optional<NormAdd> add = std::exchange(x.deferred_add, {})) op.run(*add);
  if (!x.deferred_norm) return;
  LayerNorm norm = *x.deferred_norm;
  norm.y = x.plain = op.like(norm.x);
  if (!norm.rms) norm.mean = op.allocate({norm.x.rows()}, DType::kF32);
  norm.rstd = op.allocate({norm.x.rows()}, DType::kF32);
  op.run(norm);
}

Tensor head_logits(Ops& op, const MatmulInput& x, const Tensor& head) {
  if (op.pass().generating) {
    const DecodeMatmul matmul =
        decode_matmul(op, x, {.matrix = {{head}}}, DType::kF32, std::nullopt);
    op.run(matmul);
    return matmul.y;
  }
  Tensor y = op.output_for(x, head.rows(), DType::kF32);
  op.run(Matmul{x.plain, head, {}, y});
  return y;
}

}  // namespace kiln
