#pragma once

// A bf16 or FP8 matmul whose epilogue costs no time. Each block stays resident and has three
// warpgroups. One copies operands into a ring. The other two take turns at the tensor cores, a
// whole tile each, so one runs its epilogue while the other multiplies. Blocks come in pairs that
// lie one above the other in the output, and share their reads of B.

#include "cuda/hopper/slab.cuh"

namespace kiln::cuda::hopper {

inline constexpr int kGemmRows = 128;
inline constexpr int kGemmCols = 192;  // With 128 rows, 192 sums a thread: all that registers hold.
inline constexpr int kGemmDepth = 64;
inline constexpr int kGemmStages = 4;
inline constexpr int kGemmHalves = kGemmRows / 64;
inline constexpr int kGemmChunks = kGemmCols / kTileCols;
inline constexpr int kWarpBuffers = 4;
inline constexpr int kConsumerWarps = 8;

/// Shared memory that is one consumer warp's own.
using WarpBuffers = SharedTile<kWarpRows>[kWarpBuffers];

/// One warp's view of an output tile. Its sums are slabs, 2 halves down by 3 chunks across.
struct GemmTile {
  int row, col;  ///< Of the whole tile.
  int warp;      ///< Among the consumers. Warps 4g to 4g + 3 share a tile.
  WarpBuffers* buffers;
  Barrier* loaded;  ///< One for each of this warp's slabs.
  uint32_t turn;    ///< Tiles that this warp has finished.

  [[nodiscard]] __device__ Coordinates slab(int half, int chunk) const {
    return {col + chunk * kTileCols, row + half * 64 + warp % 4 * kWarpRows};
  }
  [[nodiscard]] __device__ uint32_t buffer(int index) const {
    return buffers[warp][index % kWarpBuffers].address();
  }
  __device__ void sync_warpgroup() const { named_barrier(3 + warp / 4, kWarpgroup); }
};

using GemmSums = float[kGemmHalves][kGemmCols / 2];

struct GemmShared {
  SharedTile<kGemmRows> a[kGemmStages];
  SharedTile<kGemmCols> b[kGemmStages];
  WarpBuffers buffers[kConsumerWarps];
  Ring<kGemmStages> ring;
  Barrier loaded[kConsumerWarps][kGemmHalves * kGemmChunks];
};

struct GemmProblem {
  CUtensorMap a, b;
  int down, across;  ///< Pairs of tiles in the output.
  int depth;         ///< Stages for each tile.

  /// Neighbours in time walk along the shorter side, whose operand then stays in L2.
  [[nodiscard]] __device__ Coordinates origin(int pair) const {
    const bool by_rows = across * kGemmCols <= down * 2 * kGemmRows;
    const int y = by_rows ? pair / across : pair % down;
    const int x = by_rows ? pair % across : pair / down;
    return {x * kGemmCols, (2 * y + static_cast<int>(blockIdx.x % 2)) * kGemmRows};
  }
  /// The index of this block's tile number `i`.
  __device__ static int pair(int i) {
    return static_cast<int>(blockIdx.x / 2 + i * (gridDim.x / 2));
  }
  [[nodiscard]] __device__ bool has_tile(int i) const { return pair(i) < down * across; }
};

template <Inner LayoutB>
__device__ void copy_operands(const GemmProblem& p, GemmShared& shared) {
  const auto rank = static_cast<int>(blockIdx.x % 2);
  uint32_t turn = 0;
  for (int i = 0; p.has_tile(i); ++i) {
    const Coordinates tile = p.origin(GemmProblem::pair(i));
    for (int k = 0; k < p.depth * kGemmDepth; k += kGemmDepth, ++turn) {
      shared.ring.wait_empty(turn);
      Barrier& full = shared.ring.full(turn);
      full.arrive_expecting((kGemmRows + kGemmCols) * kRowBytes);
      const uint32_t slot = turn % kGemmStages;
      load_tile(shared.a[slot].address(), p.a, {k, tile.row}, full);
      // Each block of the pair fetches half of B for both.
      if constexpr (LayoutB == Inner::kAlongRows) {
        const int first = rank * kGemmCols / 2;
        load_tile_for_pair(shared.b[slot].address(first), p.b, {k, tile.col + first}, full);
      } else {
        const int first = rank * kGemmDepth / 2;
#pragma unroll
        for (int chunk = 0; chunk < kGemmChunks; ++chunk) {
          load_tile_for_pair(shared.b[slot].address(chunk * kGemmDepth + first), p.b,
                             {tile.col + chunk * kTileCols, k + first}, full);
        }
      }
    }
  }
  // The other block signals this one's barriers, so this one must outlast those signals.
  for (int stage = 0; stage < kGemmStages; ++stage) shared.ring.wait_empty(turn + stage);
}

/// Leaves the last stage in flight, so that the other warpgroup can start without a gap.
template <Inner LayoutB, DType FormatA>
__device__ void multiply_tile(GemmSums& sums, GemmShared& shared, uint32_t first_turn, int depth) {
  for (int stage = 0; stage < depth; ++stage) {
    const uint32_t turn = first_turn + stage;
    const uint32_t slot = turn % kGemmStages;
    shared.ring.wait_full(turn);
    begin_matmuls();
#pragma unroll
    for (int step = 0; step < kGemmDepth / kInnerStep; ++step) {
#pragma unroll
      for (int half = 0; half < kGemmHalves; ++half) {
        matmul<LayoutB, FormatA>(
            sums[half], operand<Inner::kAlongRows>(shared.a[slot].address(64 * half), step),
            operand<LayoutB>(shared.b[slot].address(), step), stage > 0 || step > 0);
      }
    }
    commit_matmuls();
    wait_matmuls<1>();
    if (stage > 0 && lane_index() < 2) shared.ring.empty(turn - 1).arrive_in_block(lane_index());
  }
}

template <Inner LayoutB, DType FormatA, class Epilogue>
__device__ void consume_tiles(const GemmProblem& p, const Epilogue& epilogue, GemmShared& shared,
                              int warp) {
  const int group = warp / 4;
  for (int i = group; p.has_tile(i); i += 2) {
    const Coordinates origin = p.origin(GemmProblem::pair(i));
    const GemmTile tile{origin.row,     origin.col,          warp,
                        shared.buffers, shared.loaded[warp], static_cast<uint32_t>(i / 2)};
    epilogue.prefetch(tile);
    GemmSums sums;
    if constexpr (FormatA != DType::kBF16) {
      // Left undefined, their registers count as taken all through the last tile's epilogue.
#pragma unroll
      for (int j = 0; j < kGemmHalves * kGemmCols / 2; ++j)
        sums[j % kGemmHalves][j / kGemmHalves] = 0;
#pragma unroll
      for (auto& half : sums) pin(half);
    }
    if (i > 0) named_barrier(1 + group, 2 * kWarpgroup);  // Wait for this warpgroup's turn.
    multiply_tile<LayoutB, FormatA>(sums, shared, i * p.depth, p.depth);
    if (p.has_tile(i + 1)) asm volatile("bar.arrive %0, %1;" ::"r"(2 - group), "n"(2 * kWarpgroup));
    wait_matmuls<0>();
    if (lane_index() < 2) shared.ring.empty((i + 1) * p.depth - 1).arrive_in_block(lane_index());
#pragma unroll
    for (auto& half : sums) pin(half);
    epilogue.finish(tile, sums);
  }
  wait_stores_written();
}

template <Inner LayoutB, DType FormatA, class Epilogue>
__global__ void __cluster_dims__(2) __launch_bounds__(3 * kWarpgroup, 1)
    gemm_kernel(const __grid_constant__ GemmProblem p, const __grid_constant__ Epilogue epilogue) {
  auto& shared = shared_layout<GemmShared>();
  if (threadIdx.x == 0) shared.ring.init(1, 2 * 4);  // Four warps in each block free a stage.
  if (threadIdx.x < kConsumerWarps) {
    for (Barrier& barrier : shared.loaded[threadIdx.x]) barrier.init(1);
  }
  asm volatile(
      "fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::
          : "memory");
  await_previous_kernel();
  const int warp = warp_index();
  if (warp >= kConsumerWarps) {
    shrink_registers<24>();
    if (threadIdx.x == kConsumerWarps * kWarp) copy_operands<LayoutB>(p, shared);
  } else {
    grow_registers<240>();
    consume_tiles<LayoutB, FormatA>(p, epilogue, shared, warp);
  }
}

template <class... Tensors>
bool gemm_can_take(const Launch& launch, const Tensors&... tensors) {
  return is_hopper(launch) &&
         ((!tensors || (tensors.dtype() == DType::kBF16 && rows_are_packed(tensors))) && ...);
}

/// Rows of output tiles, with the one that an odd count gains by pairing.
inline int64_t gemm_tile_rows(int64_t rows) { return 2 * ceil_div(rows, int64_t{2} * kGemmRows); }

/// a · bᵀ if b's inner dimension is along its rows, or else a · b. The epilogue stores the result.
/// It has `prefetch(tile)`, called before the tile's turn, and `finish(tile, sums)`.
/// FP8 operands are passed as bf16 of half the width, since copying them is the same.
template <Inner LayoutB, DType FormatA = DType::kBF16, class Epilogue>
void gemm(const Launch& launch, const Tensor& a, const Tensor& b, const Epilogue& epilogue) {
  constexpr bool kTransposed = LayoutB == Inner::kAlongRows;
  const GemmProblem p{tensor_map(a, kGemmRows),
                      tensor_map(b, (kTransposed ? kGemmCols : kGemmDepth) / 2),
                      static_cast<int>(gemm_tile_rows(a.rows()) / 2),
                      static_cast<int>(ceil_div(kTransposed ? b.rows() : b.cols(), kGemmCols)),
                      static_cast<int>(ceil_div(a.cols(), kGemmDepth))};
  const int64_t pairs = std::min(p.down * p.across, launch.multiprocessors() / 2);
  launch(gemm_kernel<LayoutB, FormatA, Epilogue>,
         {2 * pairs, 3 * kWarpgroup, sizeof(GemmShared), Start::kEarly}, p, epilogue);
}

}  // namespace kiln::cuda::hopper
