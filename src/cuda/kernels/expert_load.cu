#include "cuda/kernels/warp_rows.cuh"
#include "ops/cross_entropy.h"
#include "ops/routing.h"

namespace kiln::cuda {
namespace {

constexpr int kBlockTokens = 32;

/// A token's warp looks ahead for a target, as far as its sequence goes.
__global__ void __launch_bounds__(kWarpRowThreads)
    mark_kernel(float* counted, const int32_t* targets, const int32_t* starts, int64_t tokens,
                int64_t seq) {
  await_previous_kernel();
  const int64_t token = warp_row();
  if (token >= tokens) return;
  const int64_t end = round_up(token + 1, seq);
  bool is_counted = false;
  for (int64_t at = token + lane_index(); !is_counted; at += kWarp) {
    const bool is_within = at < end && (starts == nullptr || starts[at] == starts[token]);
    is_counted = __any_sync(kAllLanes, is_within && targets[at] != kNoTarget ? 1 : 0) != 0;
    if (__all_sync(kAllLanes, is_within ? 1 : 0) == 0) break;
  }
  if (lane_index() == 0) counted[token] = is_counted ? 1 : 0;
}

bool mark_counted(Launch& launch, const MarkCounted& op) {
  launch(mark_kernel, warp_for_each(op.targets.size()), op.counted.as<float>(),
         op.targets.as<int32_t>(), op.sequence_starts.as<int32_t>(), op.targets.size(),
         op.targets.cols());
  return true;
}

/// Each block leaves the load of its tokens, with a thread for each expert.
__global__ void __launch_bounds__(kMostExperts)
    tally_kernel(float* parts, const float* probabilities, const int32_t* picks,
                 const float* counted, int64_t tokens, int experts, int each) {
  __shared__ int counts[kMostExperts];
  const auto own = static_cast<int>(threadIdx.x);
  counts[own] = 0;
  await_previous_kernel();
  __syncthreads();
  const int64_t first = int64_t{blockIdx.x} * kBlockTokens;
  const int64_t end = min(first + kBlockTokens, tokens);
  for (int64_t pick = first * each + own; pick < end * each; pick += blockDim.x) {
    atomicAdd(&counts[picks[pick]], static_cast<int>(counted[pick / each]));
  }
  __syncthreads();
  if (own >= experts) return;
  float sum = 0;
#pragma unroll 8
  for (int64_t token = first; token < end; ++token)
    sum += counted[token] * probabilities[token * experts + own];
  parts[int64_t{own} * gridDim.x + blockIdx.x] = static_cast<float>(counts[own]);
  parts[int64_t{experts + own} * gridDim.x + blockIdx.x] = sum;
}

__global__ void __launch_bounds__(kWarpRowThreads)
    total_kernel(float* load, float* pooled, const float* parts, int64_t count, int experts) {
  await_previous_kernel();
  const int64_t row = warp_row();
  if (row >= 2 * int64_t{experts}) return;
  float sum = 0;
#pragma unroll 8
  for (int64_t i = lane_index(); i < count; i += kWarp) sum += parts[row * count + i];
  sum = warp_reduce<Add>(sum);
  if (lane_index() != 0) return;
  load[row] = sum;
  if (row < experts) pooled[row] += sum;
}

bool tally_routes(Launch& launch, const TallyRoutes& op) {
  const auto experts = static_cast<int>(op.pooled.size());
  const int64_t blocks = ceil_div(op.picks.rows(), kBlockTokens);
  auto* parts = launch.scratch<float>(blocks * op.load.size());
  launch(tally_kernel, {blocks, static_cast<int>(round_up(experts, 128)), 0, Start::kEarly}, parts,
         op.probabilities.as<float>(), op.picks.as<int32_t>(), op.counted.as<float>(),
         op.picks.rows(), experts, static_cast<int>(op.picks.cols()));
  launch(total_kernel, warp_for_each(op.load.size()), op.load.as<float>(), op.pooled.as<float>(),
         parts, blocks, experts);
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric, {variant("warp", mark_counted, {"sequence_starts"}),
                                  variant("two_pass", tally_routes)});
});

}  // namespace
}  // namespace kiln::cuda
