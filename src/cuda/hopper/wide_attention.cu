#include "cuda/hopper/warpgroup_mma.cuh"
#include "cuda/hopper/wide_attention.cuh"
#include "cuda/kernels/wide_attention.cuh"

namespace kiln::cuda::hopper {

bool wide_attention(Launch& launch, const Attention& op) {
  return is_hopper(launch) && wide::forward<WarpgroupMma>(launch, op);
}

bool wide_attention_backward(Launch& launch, const AttentionBackward& op) {
  return is_hopper(launch) && wide::backward<WarpgroupMma>(launch, op);
}

}  // namespace kiln::cuda::hopper
