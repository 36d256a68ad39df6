// A stable counting sort of the picks by their experts, with a thread for each pick.

#include <cub/block/block_scan.cuh>
#include "cuda/kernels/reduce.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/expert_rows.h"
#include "ops/routing.h"

namespace kiln::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kWarps = kThreads / kWarp;

struct Problem {
  const int32_t* picks;
  int32_t *starts, *places, *sources;
  int32_t* counts;  ///< (blocks, experts)
  int64_t pick_count, rows;
  int experts, granule;
};

__global__ void __launch_bounds__(kThreads) count_kernel(Problem p) {
  __shared__ int counts[kThreads];
  const auto own = static_cast<int>(threadIdx.x);
  counts[own] = 0;
  await_previous_kernel();
  __syncthreads();
  if (thread_index() < p.pick_count) atomicAdd(&counts[p.picks[thread_index()]], 1);
  for (int64_t row = thread_index(); row < p.rows; row += int64_t{gridDim.x} * kThreads)
    p.sources[row] = kIdleRow;
  __syncthreads();
  if (own < p.experts) p.counts[blockIdx.x * p.experts + own] = counts[own];
}

/// A pick's row is its group's start, plus its expert's picks in earlier blocks, warps and lanes.
__global__ void __launch_bounds__(kThreads) place_kernel(Problem p) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan_memory;
  __shared__ int totals[kThreads];
  __shared__ int earlier[kThreads];
  __shared__ uint16_t of_warp[kWarps][kMostExperts];
  const auto own = static_cast<int>(threadIdx.x);
  totals[own] = earlier[own] = 0;
  for (int e = lane_index(); e < p.experts; e += kWarp) of_warp[own / kWarp][e] = 0;
  await_previous_kernel();
  __syncthreads();
  const int expert = thread_index() < p.pick_count ? p.picks[thread_index()] : -1;
#pragma unroll 4
  for (int i = own; i < static_cast<int>(gridDim.x) * p.experts; i += kThreads) {
    const int count = p.counts[i];
    atomicAdd(&totals[i % p.experts], count);
    if (i / p.experts < static_cast<int>(blockIdx.x)) atomicAdd(&earlier[i % p.experts], count);
  }
  const unsigned alike = __match_any_sync(kAllLanes, expert);
  const int rank = __popc(alike & ((1U << static_cast<unsigned>(lane_index())) - 1));
  if (expert >= 0 && rank == 0) of_warp[own / kWarp][expert] = __popc(alike);
  __syncthreads();
  int start = 0;
  Scan(scan_memory).ExclusiveSum((totals[own] + p.granule - 1) / p.granule * p.granule, start);
  if (blockIdx.x == 0 && own <= p.experts) p.starts[own] = start;
  earlier[own] += start;
  for (int warp = 0, before = 0; own < p.experts && warp < kWarps; ++warp) {
    const int count = of_warp[warp][own];
    of_warp[warp][own] = before;
    before += count;
  }
  __syncthreads();
  if (expert < 0) return;
  const int row = p.places[thread_index()] = earlier[expert] + of_warp[own / kWarp][expert] + rank;
  p.sources[row] = static_cast<int32_t>(thread_index());
}

bool group_picks(Launch& launch, const GroupPicks& op) {
  const Grid grid{ceil_div(op.picks.size(), kThreads), kThreads, 0, Start::kEarly};
  const int64_t experts = op.starts.size() - 1;
  const Problem p{op.picks.as<int32_t>(),
                  op.starts.as<int32_t>(),
                  op.places.as<int32_t>(),
                  op.sources.as<int32_t>(),
                  launch.scratch<int32_t>(grid.blocks * experts),
                  op.picks.size(),
                  op.sources.size(),
                  static_cast<int>(experts),
                  static_cast<int>(op.granule)};
  launch(count_kernel, grid, p);
  launch(place_kernel, grid, p);
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric, {variant("counting", group_picks, {"granule"})});
});

}  // namespace
}  // namespace kiln::cuda
