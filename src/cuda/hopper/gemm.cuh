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
inline constexpr int kSlabs = kGemmHalves * kGemmChunks;  // Of a tile, for each warp.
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
  static constexpr int kCols = kGemmCols;
  SharedTile<kGemmRows> a[kGemmStages];
  SharedTile<kGemmCols> b[kGemmStages];
  WarpBuffers buffers[kConsumerWarps];
  Ring<kGemmStages> ring;
  Barrier loaded[kConsumerWarps][kGemmHalves * kGemmChunks];
};

/// What is settled at compile time. FP8 operands are passed as bf16 of half the width, since
/// copying them is the same.
template <Inner LayoutB, DType FormatA = DType::kBF16>
struct GemmForm {
  static constexpr Inner kLayoutB = LayoutB;  ///< Along its rows for a · bᵀ, and otherwise a · b.
  static constexpr DType kFormatA = FormatA;
  /// B's rows are gates and then as many values, and a tile has 96 of each, side by side.
  static constexpr bool kGated = false;
  /// A second, short product in bf16 may be added. Before that, the epilogue's `rescale(sums)`
  /// undoes FP8's scales.
  static constexpr bool kTakesTerm = false;
  static constexpr Inner kLayoutTerm = LayoutB;
};
using ForwardGemm = GemmForm<Inner::kAlongRows>;
using InputGradGemm = GemmForm<Inner::kDownColumns>;

/// With more stages of a term, the ring could not hold them all at once.
inline constexpr int kMostTermStages = 2;

struct GemmOperands {
  CUtensorMap a, b;
  int depth;  ///< Stages for each tile.
};

struct GemmProblem {
  GemmOperands product, term;
  int shorter, longer;  ///< The output's sides, in pairs of tiles.
  bool is_tall;         ///< The shorter side goes across.
  int band;

  /// Neighbours in time walk over a band of the shorter side, whose operand then stays in L2.
  [[nodiscard]] __device__ Coordinates origin(int pair, int tile_cols) const {
    const int first = pair / (band * longer) * band;
    const int width = min(band, shorter - first);
    const int along = (pair - first * longer) / width;
    const int within = first + (pair - first * longer) % width;
    return {(is_tall ? within : along) * tile_cols,
            (2 * (is_tall ? along : within) + static_cast<int>(blockIdx.x % 2)) * kGemmRows};
  }
  /// The index of this block's tile number `i`.
  __device__ static int pair(int i) {
    return static_cast<int>(blockIdx.x / 2 + i * (gridDim.x / 2));
  }
  [[nodiscard]] __device__ bool has_tile(int i) const { return pair(i) < shorter * longer; }
};

template <Inner LayoutB, bool Gated, class Shared>
__device__ void copy_stages(const GemmOperands& from, Coordinates tile, Shared& shared,
                            uint32_t& turn) {
  const auto rank = static_cast<int>(blockIdx.x % 2);
#pragma unroll 1
  for (int k = 0; k < from.depth * kGemmDepth; k += kGemmDepth, ++turn) {
    shared.ring.wait_empty(turn);
    Barrier& full = shared.ring.full(turn);
    full.arrive_expecting((kGemmRows + Shared::kCols) * kRowBytes);
    const uint32_t slot = turn % kGemmStages;
    load_tile(shared.a[slot].address(), from.a, {k, tile.row}, full);
    // Each block of the pair fetches half of B for both.
    if constexpr (LayoutB == Inner::kAlongRows) {
      const int first = rank * Shared::kCols / 2;
      load_tile_for_pair(
          shared.b[slot].address(first), from.b,
          Gated ? Coordinates{k, tile.col / 2, rank} : Coordinates{k, tile.col + first}, full);
    } else {
      const int first = rank * kGemmDepth / 2;
#pragma unroll
      for (int chunk = 0; chunk < Shared::kCols / kTileCols; ++chunk) {
        load_tile_for_pair(shared.b[slot].address(chunk * kGemmDepth + first), from.b,
                           {tile.col + chunk * kTileCols, k + first}, full);
      }
    }
  }
}

template <class Form, class Shared>
__device__ void copy_operands(const GemmProblem& p, Shared& shared) {
  uint32_t turn = 0;
  for (int i = 0; p.has_tile(i); ++i) {
    const Coordinates tile = p.origin(GemmProblem::pair(i), Shared::kCols);
    copy_stages<Form::kLayoutB, Form::kGated>(p.product, tile, shared, turn);
    if constexpr (Form::kTakesTerm)
      copy_stages<Form::kLayoutTerm, Form::kGated>(p.term, tile, shared, turn);
  }
  // The other block signals this one's barriers, so this one must outlast those signals.
  for (int stage = 0; stage < kGemmStages; ++stage) shared.ring.wait_empty(turn + stage);
}

/// Leaves the last stage in flight, so that the other warpgroup can start without a gap.
template <Inner LayoutB, DType FormatA>
__device__ void multiply_tile(GemmSums& sums, GemmShared& shared, uint32_t first_turn, int depth,
                              bool add) {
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
            operand<LayoutB>(shared.b[slot].address(), step), add || stage > 0 || step > 0);
      }
    }
    commit_matmuls();
    wait_matmuls<1>();
    if (stage > 0 && lane_index() < 2) shared.ring.empty(turn - 1).arrive_in_block(lane_index());
  }
}

/// Waits for the stage that `multiply_tile` left in flight.
__device__ inline void finish_stage(GemmSums& sums, GemmShared& shared, uint32_t turn) {
  wait_matmuls<0>();
  if (lane_index() < 2) shared.ring.empty(turn).arrive_in_block(lane_index());
#pragma unroll
  for (auto& half : sums) pin(half);
}

template <class Form, class Epilogue>
__device__ void consume_tiles(const GemmProblem& p, const Epilogue& epilogue, GemmShared& shared,
                              int warp) {
  const int group = warp / 4;
  const int term_depth = Form::kTakesTerm ? p.term.depth : 0;
  for (int i = group; p.has_tile(i); i += 2) {
    const Coordinates origin = p.origin(GemmProblem::pair(i), kGemmCols);
    const GemmTile tile{origin.row,     origin.col,          warp,
                        shared.buffers, shared.loaded[warp], static_cast<uint32_t>(i / 2)};
    epilogue.prefetch(tile);
    GemmSums sums;
    if constexpr (Form::kFormatA != DType::kBF16 || Form::kTakesTerm) {
      // Left undefined, their registers count as taken all through the last tile's epilogue.
#pragma unroll
      for (int j = 0; j < kGemmHalves * kGemmCols / 2; ++j)
        sums[j % kGemmHalves][j / kGemmHalves] = 0;
#pragma unroll
      for (auto& half : sums) pin(half);
    }
    if (i > 0) named_barrier(1 + group, 2 * kWarpgroup);  // Wait for this warpgroup's turn.
    const uint32_t first_turn = i * (p.product.depth + term_depth);
    const uint32_t term_turn = first_turn + p.product.depth;
    multiply_tile<Form::kLayoutB, Form::kFormatA>(sums, shared, first_turn, p.product.depth, false);
    // A barrier tells only two phases apart, so the other warpgroup must not get to a slot's next.
    for (int stage = 0; stage < term_depth; ++stage) shared.ring.wait_full(term_turn + stage);
    if (p.has_tile(i + 1)) arrive_at_barrier(2 - group, 2 * kWarpgroup);
    finish_stage(sums, shared, term_turn - 1);
    if constexpr (Form::kTakesTerm) {
      if constexpr (Form::kFormatA != DType::kBF16) epilogue.rescale(sums);
      if (term_depth > 0) {
        multiply_tile<Form::kLayoutTerm, DType::kBF16>(sums, shared, term_turn, term_depth, true);
        finish_stage(sums, shared, term_turn + term_depth - 1);
      }
    }
    epilogue.finish(tile, sums);
  }
  wait_stores_written();
}

template <class Form, class Epilogue>
__global__ void __cluster_dims__(2) __launch_bounds__(3 * kWarpgroup, 1)
    gemm_kernel(const __grid_constant__ GemmProblem p, const __grid_constant__ Epilogue epilogue) {
  auto& shared = shared_layout<GemmShared>();
  if (threadIdx.x == 0) shared.ring.init(1, 2 * 4);  // Four warps in each block free a stage.
  if (threadIdx.x < kConsumerWarps) {
    for (Barrier& barrier : shared.loaded[threadIdx.x]) barrier.init(1);
  }
  sync_cluster_after_init();
  await_previous_kernel();
  const int warp = warp_index();
  if (warp >= kConsumerWarps) {
    shrink_registers<24>();
    if (threadIdx.x == kConsumerWarps * kWarp) copy_operands<Form>(p, shared);
  } else {
    grow_registers<240>();
    consume_tiles<Form>(p, epilogue, shared, warp);
  }
}

template <class... Tensors>
bool gemm_can_take(const Launch& launch, const Tensors&... tensors) {
  return is_hopper(launch) &&
         ((!tensors || (tensors.dtype() == DType::kBF16 && rows_are_packed(tensors))) && ...);
}

/// Rows of output tiles, with the one that an odd count gains by pairing.
inline int64_t gemm_tile_rows(int64_t rows) { return 2 * ceil_div(rows, int64_t{2} * kGemmRows); }

inline GemmOperands gemm_operands(const Tensor& a, const Tensor& b, Inner layout_b, bool gated,
                                  int tile_cols) {
  if (!a) return {};
  return {
      tensor_map(a, kGemmRows),
      tensor_map(b, (layout_b == Inner::kAlongRows ? tile_cols : kGemmDepth) / 2, gated ? 2 : 1),
      static_cast<int>(ceil_div(a.cols(), kGemmDepth))};
}

/// The product of a and b, plus that of `left` and `right` if they are given.
template <class Form>
GemmProblem gemm_problem(const Tensor& a, const Tensor& b, const Tensor& left, const Tensor& right,
                         int tile_cols) {
  // What L2 can keep while the other operand and the output stream through it.
  constexpr int64_t kBandBytes = 16 << 20;
  // The resident blocks read least if they cover about a square.
  constexpr int64_t kNarrowestBand = 8;
  const int64_t down = gemm_tile_rows(a.rows()) / 2;
  const int64_t across =
      ceil_div(Form::kLayoutB == Inner::kAlongRows ? b.rows() : b.cols(), tile_cols);
  const bool is_tall = across * tile_cols <= down * 2 * kGemmRows;
  const int64_t shorter = is_tall ? across : down;
  const int64_t strip_bytes = (is_tall ? tile_cols : 2 * kGemmRows) * a.cols() * 2;
  const int64_t bands = ceil_div(shorter, std::max(kBandBytes / strip_bytes, kNarrowestBand));
  return {.product = gemm_operands(a, b, Form::kLayoutB, Form::kGated, tile_cols),
          .term = gemm_operands(left, right, Form::kLayoutTerm, Form::kGated, tile_cols),
          .shorter = static_cast<int>(shorter),
          .longer = static_cast<int>(is_tall ? down : across),
          .is_tall = is_tall,
          .band = static_cast<int>(ceil_div(shorter, bands))};
}

inline Grid gemm_grid(const Launch& launch, const GemmProblem& p, int64_t shared_bytes) {
  const int64_t pairs = std::min(p.shorter * p.longer, launch.multiprocessors() / 2);
  return {2 * pairs, 3 * kWarpgroup, shared_bytes, Start::kEarly};
}

/// Runs `gemm_problem`. The epilogue stores the result. It has `prefetch(tile)`, called before the
/// tile's turn, and `finish(tile, sums)`.
template <class Form, class Epilogue>
void gemm(const Launch& launch, const Tensor& a, const Tensor& b, const Epilogue& epilogue,
          const Tensor& left = {}, const Tensor& right = {}) {
  const GemmProblem p = gemm_problem<Form>(a, b, left, right, kGemmCols);
  launch(gemm_kernel<Form, Epilogue>, gemm_grid(launch, p, sizeof(GemmShared)), p, epilogue);
}

}  // namespace kiln::cuda::hopper
