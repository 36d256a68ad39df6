#include "model/layers/matrix.h"

#include <utility>

#include "ops/quantized_matmul.h"

namespace kiln {
namespace {

/// Room for the weight's cast in the forward pass. Its scale is dithered, except in calibration,
/// which is still finding the plain one.
Fp8Tensor forward_cast(Ops& op, const Matrix& w) {
  Fp8Tensor cast = w.fp8.cast_at(Fp8State::kWeight);
  cast.rows = op.allocate(w.shape(), DType::kE4M3);
  if (!op.pass().calibrating) cast.scale = w.dithered_scale;
  return cast;
}

}  // namespace

Tensor dequantized(Ops& op, const Matrix& w) {
  const QuantizedMatrix& stored = w.quantized;
  if (!stored) return w.weight.value;
  Tensor weight = op.allocate(stored.shape, stored.scales.dtype());
  op.run(Dequantize{stored, weight});
  return weight;
}

bool multiplies_codes(const Ops& op, const Matrix& w) {
  return !op.pass().training && w.quantized && w.quantized.has_whole_blocks_in_rows();
}

void multiply(Ops& op, const Tensor& x, const Matrix& w, const Tensor& bias, const Tensor& y,
              bool accumulate) {
  multiplies_codes(op, w) ? op.run(QuantizedMatmul{{x, {}, bias, y, accumulate}, w.quantized})
                          : op.run(Matmul{x, dequantized(op, w), bias, y, accumulate});
}

void weight_grad(Ops& op, const Matrix& w, const Tensor& dy, const Tensor& x) {
  if (w.weight.grad)
    op.executor().run_on_side_stream(MatmulWeightGrad{dy, x, w.weight.grad, op.pass().accumulate});
}

Fp8Product forward_product(Ops& op, MatmulInput& x, const Matrix& w) {
  if (!x.cast) x.cast = op.cast_to_fp8(x.plain, w.fp8, Fp8State::kInput);
  const Fp8Tensor weight = forward_cast(op, w);
  op.run_casting(Fp8Cast{w.weight.value, weight}, weight);
  return {std::exchange(x.cast.rows, {}), x.cast.scale, weight.rows, weight.scale};
}

Fp8Product backward_product(Ops& op, const Fp8Tensor& dy, const Fp8Tensor& x, const Matrix& w) {
  Fp8Tensor weight = w.fp8.cast_at(Fp8State::kWeight);
  weight.columns = op.allocate({w.shape()[1], w.shape()[0]}, DType::kE4M3);
  op.run(Fp8Cast{w.weight.value, weight});
  if (w.weight.grad) {
    op.executor().run_on_side_stream(Fp8Matmul{
        {dy.columns, dy.scale, x.columns, x.scale}, {}, w.weight.grad, op.pass().accumulate});
  }
  return {dy.rows, dy.scale, weight.columns, weight.scale};
}

Fp8Tensor frozen_operand(Ops& op, const Tensor& x, const Matrix& w, bool is_gradient) {
  // With no weight gradient to form, each factor is needed in one layout only.
  Fp8Tensor a = w.fp8.cast_at(is_gradient ? Fp8State::kOutputGrad : Fp8State::kInput);
  a.rows = op.allocate(x.shape(), is_gradient ? DType::kE5M2 : DType::kE4M3);
  a.interleaved = false;
  return a;
}

Fp8Product frozen_product(Ops& op, const Tensor& x, const Matrix& w, bool is_gradient) {
  const Fp8Tensor cast = frozen_operand(op, x, w, is_gradient);
  op.run_casting(Fp8Cast{x, cast}, cast);
  return frozen_product(op, cast, w, is_gradient);
}

Fp8Product frozen_product(Ops& op, const Fp8Tensor& x, const Matrix& w, bool is_gradient) {
  if (!is_gradient) {
    const Fp8Tensor cast = forward_cast(op, w);
    op.run_casting(Fp8Cast{dequantized(op, w), cast}, cast);
    return {x.rows, x.scale, cast.rows, cast.scale};
  }
  Fp8Tensor cast = w.fp8.cast_at(Fp8State::kWeight);
  cast.columns = w.kept_columns;
  if (!cast.columns) {
    cast.columns = op.allocate({w.shape()[1], w.shape()[0]}, DType::kE4M3);
    op.run_casting(Fp8Cast{dequantized(op, w), cast}, cast);
  }
  return {x.rows, x.scale, cast.columns, cast.scale};
}

}  // namespace kiln
