#include "cuda/kernels/reduce.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/screen_rule.h"

namespace kiln::cuda {
namespace {

__global__ void __launch_bounds__(1024)
    screen_kernel(OutlierRule rule, const float* losses, int64_t count, const float* norm) {
  __shared__ float rings[2 * kOutlierWindow];
  await_previous_kernel();
  if (threadIdx.x < 2 * kOutlierWindow) rings[threadIdx.x] = rule.windows[threadIdx.x];
  float sum = 0;
#pragma unroll 16
  for (int64_t i = threadIdx.x; i < count; i += blockDim.x) sum += losses[i];
  sum = block_reduce<Add>(sum);
  if (threadIdx.x == 0) rule.apply(sum / static_cast<float>(count), *norm, rings);
}

bool one_block(Launch& launch, const OutlierCheck& op) {
  launch(screen_kernel, {1, 1024, 0, Start::kEarly}, OutlierRule::of(op), op.losses.as<float>(),
         op.losses.size(), op.norm.as<float>());
  return true;
}

}  // namespace

Variants screen_variants() { return {variant("one_block", one_block)}; }

}  // namespace kiln::cuda
