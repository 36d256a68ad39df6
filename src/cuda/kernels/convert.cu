#include "cuda/kernels/elementwise.cuh"
#include "ops/convert.h"

namespace kiln::cuda {
namespace {

struct Same {
  __device__ float operator()(int64_t /*index*/, float x) const { return x; }
};

bool convert_packed(Launch& launch, const Convert& op) {
  dispatch_width(op.x.dtype(), all_aligned(op.x, op.y), [&]<class In, int W>(In, Constant<W>) {
    dispatch(op.y.dtype(), [&]<class Out>(Out) {
      launch(map_kernel<W, Same, Out, In>, elementwise_grid(launch, op.x.size(), W), op.x.size(),
             op.y.as<Out>(), op.x.as<In>());
    });
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric, {variant("packed", convert_packed)});
});

}  // namespace
}  // namespace kiln::cuda
