#include "cuda/kernels/elementwise.cuh"
#include "ops/scale_add.h"

namespace kiln::cuda {
namespace {

template <class T, int W>
__global__ void __launch_bounds__(1024)
    scale_add_kernel(int64_t count, T* y, const T* x, const T* addend, float factor, float offset,
                     const float* multiplier) {
  release_next_kernel_if_small();
  await_previous_kernel();
  if (multiplier != nullptr) factor *= *multiplier;
  if (addend == nullptr) {
    map_elements<W>([=](int64_t /*index*/, float value) { return factor * value + offset; }, count,
                    y, x);
  } else {
    map_elements<W>(
        [=](int64_t /*index*/, float value, float more) { return factor * value + more + offset; },
        count, y, x, addend);
  }
}

bool scale_add_packed(Launch& launch, const ScaleAdd& op) {
  dispatch_width(op.x.dtype(), all_aligned(op.x, op.addend, op.y),
                 [&]<class T, int W>(T, Constant<W>) {
                   launch(scale_add_kernel<T, W>, elementwise_grid(launch, op.x.size(), W),
                          op.x.size(), op.y.as<T>(), op.x.as<T>(), op.addend.as<T>(), op.factor,
                          op.offset, op.multiplier.as<float>());
                 });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric, {variant("packed", scale_add_packed,
                                          {"addend", "factor", "offset", "multiplier"})});
});

}  // namespace
}  // namespace kiln::cuda
