#include "cuda/hopper/warpgroup_mma.cuh"
#include "cuda/kernels/delta_chunks_backward.cuh"

namespace kiln::cuda::hopper {
namespace {

bool forward(Launch& launch, const DeltaRule& op) {
  return is_hopper(launch) && delta::forward<WarpgroupMma>(launch, op);
}

bool backward(Launch& launch, const DeltaRuleBackward& op) {
  return is_hopper(launch) && delta::backward<WarpgroupMma>(launch, op);
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kHopper,
                 {variant("hopper", forward, {"heads", "head_size", "sequence_starts"}),
                  variant("hopper", backward,
                          {"heads", "head_size", "sequence_starts", "no da_log", "no ddt_bias",
                           "accumulate"})});
});

}  // namespace
}  // namespace kiln::cuda::hopper
