#include "cuda/kernels/reduce.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/outlier_check.h"

namespace kiln::cuda {
namespace {

__global__ void __launch_bounds__(1024)
    check_kernel(OutlierRule rule, const float* losses, const float* weights, int64_t count,
                 const float* norm) {
  __shared__ float rings[2 * kOutlierWindow];
  await_previous_kernel();
  if (threadIdx.x < 2 * kOutlierWindow) rings[threadIdx.x] = rule.windows[threadIdx.x];
  float sum = 0;
#pragma unroll 16
  for (int64_t i = threadIdx.x; i < count; i += blockDim.x) sum += weights[i] * losses[i];
  sum = block_reduce<Add>(sum);
  if (threadIdx.x == 0) rule.apply(sum, *norm, rings);
}

bool one_block(Launch& launch, const OutlierCheck& op) {
  launch(check_kernel, {1, 1024, 0, Start::kEarly}, OutlierRule::of(op), op.losses.as<float>(),
         op.loss_weights.as<float>(), op.losses.size(), op.norm.as<float>());
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric, {variant("one_block", one_block, {"limits"})});
});

}  // namespace
}  // namespace kiln::cuda
