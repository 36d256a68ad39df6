// The part of Ops that casts to FP8. Gradients take E5M2 for its range, and the rest E4M3.

#include <utility>

#include "model/ops.h"
#include "ops/dequantize.h"

namespace kiln {
namespace {

Fp8Tensor cast_at(const Fp8State& state, Fp8State::Site site) {
  const Fp8State own = state.slice(site, 1);
  // A weight's transpose is summed over its outputs, which lie in order in the other factor.
  return {{}, {}, own.scales, own.amax, site != Fp8State::kWeight};
}

}  // namespace

Fp8Tensor Ops::allocate_cast(const Shape& shape, const Fp8State& state, Fp8State::Site site) const {
  const DType dtype = site == Fp8State::kOutputGrad ? DType::kE5M2 : DType::kE4M3;
  Fp8Tensor cast = cast_at(state, site);
  cast.columns = allocate({shape[-1], shape.size() / shape[-1]}, dtype);
  cast.rows = allocate(shape, dtype);
  return cast;
}

void Ops::run_casting(const Op& op, const Fp8Tensor& cast) {
  if (pass_.calibrating) {
    run(op);
    run(Fp8Rescale{cast.amax, cast.scale});
  }
  run(op);
}

Fp8Tensor Ops::cast_to_fp8(const Tensor& x, const Fp8State& state, Fp8State::Site site) {
  Fp8Tensor cast = allocate_cast(x.shape(), state, site);
  run_casting(Fp8Cast{x, cast}, cast);
  return cast;
}

Fp8Product Ops::frozen_product(const Tensor& x, const Linear& w, bool is_gradient) {
  const Fp8State& state = w.base_fp8;
  // With no weight gradient to form, each factor is needed in one layout only.
  Fp8Tensor a = cast_at(state, is_gradient ? Fp8State::kOutputGrad : Fp8State::kInput);
  a.rows = allocate(x.shape(), is_gradient ? DType::kE5M2 : DType::kE4M3);
  a.interleaved = false;
  run_casting(Fp8Cast{x, a}, a);
  Fp8Tensor b = cast_at(state, Fp8State::kWeight);
  Tensor& layout = is_gradient ? b.columns : b.rows;
  const Shape shape = w.shape();
  layout = allocate(is_gradient ? Shape{shape[1], shape[0]} : shape, DType::kE4M3);
  const QuantizedMatrix& stored = w.quantized;
  stored ? run_casting(Fp8Dequantize{{stored.codes, stored.scales, {}, stored.is_fp8()}, b}, b)
         : run_casting(Fp8Cast{w.weight.value, b}, b);
  return {a.rows, a.scale, layout, b.scale};
}

// A weight is small beside the activations, so each use casts it anew, and no copy is kept.

Fp8Product Ops::forward_product(MatmulInput& x, const Linear& w) {
  if (!x.cast) x.cast = cast_to_fp8(x.plain, w.fp8, Fp8State::kInput);
  Fp8Tensor weight = cast_at(w.fp8, Fp8State::kWeight);
  weight.rows = allocate(w.weight.value.shape(), DType::kE4M3);
  run_casting(Fp8Cast{w.weight.value, weight}, weight);
  return {std::exchange(x.cast.rows, {}), x.cast.scale, weight.rows, weight.scale};
}

Fp8Product Ops::backward_product(const Fp8Tensor& dy, const Fp8Tensor& x, const Linear& w) {
  Fp8Tensor weight = cast_at(w.fp8, Fp8State::kWeight);
  weight.columns = allocate({w.weight.value.cols(), w.weight.value.rows()}, DType::kE4M3);
  run(Fp8Cast{w.weight.value, weight});
  if (w.weight.grad) {
    executor_.run_on_side_stream(
        Fp8Matmul{{dy.columns, dy.scale, x.columns, x.scale}, {}, w.weight.grad, pass_.accumulate});
  }
  return {dy.rows, dy.scale, weight.columns, weight.scale};
}

}  // namespace kiln
