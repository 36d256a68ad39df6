#include "cuda/kernels/elementwise.cuh"

namespace kiln::cuda {
namespace {

template <class T, int W>
__global__ void __launch_bounds__(1024)
    dropout_kernel(unsigned /*node*/, DropoutMask mask, int64_t count, T* y, const T* x) {
  await_previous_kernel();
  // A pack starts on a multiple of 4, so the compiler makes each shared 64-bit draw only once.
  map_elements<W>(
      [mask](int64_t i, float value) { return value * mask.factor_of(mask.random.bits16(i)); },
      count, y, x);
}

bool dropout_packed(Launch& launch, const Dropout& op) {
  dispatch_width(op.x.dtype(), all_aligned(op.x, op.y), [&]<class T, int W>(T, Constant<W>) {
    launch.masked(dropout_kernel<T, W>, elementwise_grid(launch, op.x.size(), W), op.dropout,
                  op.x.size(), op.y.as<T>(), op.x.as<T>());
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric, {variant("packed", dropout_packed, {"dropout"})});
});

}  // namespace
}  // namespace kiln::cuda
