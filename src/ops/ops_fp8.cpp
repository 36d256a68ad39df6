// The part of Ops that casts to FP8. Gradients take E5M2 for its range, and the rest E4M3.

#include <utility>

#include "ops/ops.h"

namespace kiln {
namespace {

Fp8Tensor cast_at(const Affine& w, Affine::Site site) {
  const Scales own = w.fp8.slice(site, 1);
  // A weight's transpose is summed over its outputs, which lie in order in the other factor.
  return {{}, {}, own.scales, own.seen, site != Affine::kWeight};
}

}  // namespace

Fp8Tensor Ops::allocate_cast(const Shape& shape, const Affine& w, Affine::Site site) const {
  const DType dtype = site == Affine::kOutputGrad ? DType::kE5M2 : DType::kE4M3;
  Fp8Tensor cast = cast_at(w, site);
  cast.columns = allocate({shape[-1], shape.size() / shape[-1]}, dtype);
  cast.rows = allocate(shape, dtype);
  return cast;
}

void Ops::run_casting(const Op& op, const Fp8Tensor& cast) {
  if (pass_.calibrating) {
    run(op);
    run(Fp8Rescale{cast.seen, cast.scale});
  }
  run(op);
}

Fp8Tensor Ops::quantize(const Tensor& x, const Affine& w, Affine::Site site) {
  Fp8Tensor cast = allocate_cast(x.shape(), w, site);
  run_casting(Fp8Cast{x, cast}, cast);
  return cast;
}

// A weight is small beside the activations, so each use casts it anew, and no copy is kept.

Fp8Product Ops::forward_product(MatmulInput& x, const Affine& w) {
  if (!x.cast) x.cast = quantize(x.plain, w, Affine::kInput);
  Fp8Tensor weight = cast_at(w, Affine::kWeight);
  weight.rows = allocate(w.weight.shape(), DType::kE4M3);
  run_casting(Fp8Cast{w.weight, weight}, weight);
  return {std::exchange(x.cast.rows, {}), x.cast.scale, weight.rows, weight.scale};
}

Fp8Product Ops::backward_product(const Fp8Tensor& dy, const Fp8Tensor& x, const Affine& w,
                                 const Affine& grad) {
  Fp8Tensor weight = cast_at(w, Affine::kWeight);
  weight.columns = allocate({w.weight.cols(), w.weight.rows()}, DType::kE4M3);
  run(Fp8Cast{w.weight, weight});
  run_on_side_stream(
      Fp8Matmul{{dy.columns, dy.scale, x.columns, x.scale}, {}, grad.weight, pass_.accumulate});
  return {dy.rows, dy.scale, weight.columns, weight.scale};
}

}  // namespace kiln
