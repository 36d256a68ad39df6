#include "model/layers/ops.h"

#include "ops/scale_add.h"

namespace kiln {

Fp8Tensor Fp8State::cast_at(Site site) const {
  const Fp8State own = slice(site, 1);
  // A weight's transpose is summed over its outputs, which lie in order in the other factor.
  return {{}, {}, own.scales, own.amax, site != kWeight};
}

void Ops::run(const Op& op) { trace_ != nullptr ? trace_->push_back(op) : executor_.run(op); }

Tensor Ops::output_for(const MatmulInput& x, int64_t cols, DType dtype) const {
  const Tensor& whichever = x.plain ? x.plain : x.cast.rows;
  return allocate((x.deferred_norm ? x.deferred_norm->x : whichever).shape().with(-1, cols), dtype);
}

Tensor Ops::scale(const Tensor& x, float factor) {
  if (factor != 1) run(ScaleAdd{.x = x, .y = x, .factor = factor});
  return x;
}

Tensor Ops::dropout(const Tensor& x, int64_t site) {
  if (pass_.dropout > 0) run(Dropout{x, x, dropout_at(site)});
  return x;
}

DropoutSite Ops::dropout_at(int64_t site, float rate) const {
  constexpr int64_t kSitesPerMicroBatch = int64_t{1} << 32;
  return {rate, pass_.clock, static_cast<uint64_t>(pass_.micro_batch * kSitesPerMicroBatch + site)};
}

Fp8Tensor Ops::allocate_cast(const Shape& shape, const Fp8State& state, Fp8State::Site site) const {
  const DType dtype = site == Fp8State::kOutputGrad ? DType::kE5M2 : DType::kE4M3;
  Fp8Tensor cast = state.cast_at(site);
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

}  // namespace kiln
