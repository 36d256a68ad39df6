#pragma once

// Attention's backward pass for heads of 64 and 128: deterministic, and with each score computed
// once.
//
// A job is a block of 128 keys. It walks over the tiles of 64 queries that see those keys, from the
// last down to the diagonal, and at each tile takes a step for each query head of the group. A
// block has four warpgroups:
//
//   two for keys  Each keeps 64 rows of dK and dV in registers. In a step it forms Pᵀ and dSᵀ, adds
//                 to dV and dK, and leaves dSᵀ in shared memory (attention_dkdv.cuh).
//   one for dQ    It multiplies Kᵀ · dSᵀ, which is this job's part of the tile's dQ, 64 channels
//                 at a time (attention_dq.cuh).
//   one to copy   One thread loads. Others take turns to add those parts up in global memory.
//
// A tile's parts are added in the order of their keys, which a counter for each tile enforces. The
// first job stores and the diagonal one converts to bf16, so there is no pass before or after.

#include "cuda/hopper/attention.cuh"
#include "cuda/hopper/cast_tile.cuh"
#include "cuda/kernels/bias_grad.cuh"

namespace kiln::cuda::hopper::attention {

inline constexpr int kKeyWarps = 8;
inline constexpr int kDqWarps = 4;
inline constexpr int kPartBytes = kQueries * kTileCols * 4;

/// Per query, in the order that a lane reads them: [16 columns][lane mod 4][its 4 of those
/// columns].
struct QueryStats {
  float4 lse[4][4];    ///< In base 2, negated. −∞ past the end of the row, which makes P zero.
  float4 delta[4][4];  ///< Σ dy · y

  __device__ static int index_of(int query) {
    return query / 16 * 16 + query % 8 / 2 * 4 + query % 16 / 8 * 2 + query % 2;
  }
};

struct BackwardProblem {
  CUtensorMap qkv, dy, dqkv_slabs, dqkv_tiles;
  QueryStats* stats;  ///< (batch, heads, tiles)
  float* dq;          ///< A part for each 64 channels of each of those.
  int* parts_added;   ///< A count for each part of `dq`.
  int* query_ends;    ///< For each key of the padded rows, the first later query not to see it.
  PartialSums dbias;  ///< A row for each (batch, tile), or no data if it is not wanted here.
  Sizes sizes;
  JobOrder order;
  int tiles;       ///< Of queries, rounded up to whole jobs.
  CastTiles cast;  ///< Takes the place of dqkv, in the kernel that casts.
};

struct alignas(16) BackwardJob {
  int batch, kv_head;
  int first_tile;  ///< The tile on the diagonal. Negative when there are no more jobs.
  int last_tile;

  /// Calls body(tile, query head) for each step.
  template <class Body>
  __device__ void for_each_step(const BackwardProblem& p, const Body& body) const {
    const int first_head = kv_head * p.sizes.group;
    for (int tile = last_tile; tile >= first_tile; --tile) {
#pragma unroll 1
      for (int head = first_head; head < first_head + p.sizes.group; ++head) body(tile, head);
    }
  }
  [[nodiscard]] __device__ int tile_index(const BackwardProblem& p, int tile, int head) const {
    return (batch * p.sizes.heads + head) * p.tiles + tile;
  }
  [[nodiscard]] __device__ float* dbias(const BackwardProblem& p, int tile, int column) const {
    return p.dbias.row(batch * p.tiles + tile) + column;
  }
  /// The cast's rows run on from batch to batch, so a tile past the end must not be stored.
  __device__ void store_cast(const BackwardProblem& p, int tile, int column, uint32_t rows_tile,
                             uint32_t columns_tile) const {
    if (tile * kQueries < p.sizes.seq)
      p.cast.store({column, batch * p.sizes.seq + tile * kQueries}, rows_tile, columns_tile);
  }
  /// How many jobs add to a tile's dQ before this one.
  [[nodiscard]] __device__ int rank(const BackwardProblem& p, int tile) const {
    return first_tile / 2 - p.sizes.first_key(batch, tile * kQueries) / kKeys;
  }
  [[nodiscard]] __device__ bool completes(int tile) const { return tile < first_tile + 2; }
};

template <int HeadSize>
struct BackwardShared {
  static constexpr int kHeadSize = HeadSize;
  static constexpr int kChunks = HeadSize / kTileCols;
  /// Narrow heads leave room in registers for K and V, and the next job's can then load early. With
  /// wide ones the matmuls read them from here, and results leave through V's place.
  static constexpr bool kNarrow = HeadSize == 64;
  static constexpr int kQuerySlots = kNarrow ? 4 : 2;
  static constexpr int kScoreSlots = 2;
  static constexpr int kAdders = 3;

  Tile k[2][kChunks], v[kNarrow ? 2 + 4 : 2][kChunks];
  Tile q[kQuerySlots][kChunks], dy[kQuerySlots][kChunks];
  Tile ds[kScoreSlots][2];
  SharedTile<kPartBytes / kRowBytes> dq[kAdders];
  QueryStats stats[kQuerySlots];
  float2 column_sums[kNarrow ? kKeyWarps : 1][2][kWarp];
  JobQueue<BackwardJob> jobs;
  Ring<1> key_ring;
  Ring<kQuerySlots> query_ring;
  Ring<kScoreSlots> score_ring;
  Ring<kAdders> dq_ring;  ///< Here the adder announces each free buffer, the first included.

  /// Two tiles through which a warpgroup's dK and dV leave. For narrow heads they follow V.
  [[nodiscard]] __device__ uint32_t outgoing(int half) const {
    return v[kNarrow ? 2 + 2 * half : half][0].address();
  }
};

}  // namespace kiln::cuda::hopper::attention
