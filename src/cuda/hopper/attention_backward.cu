// Attention's backward pass for heads of 64: deterministic, and with each score computed once.
//
// A job is 128 keys of one head. It walks over the tiles of 64 queries that see those keys, from
// the last down to the diagonal. Resident blocks draw jobs from a counter. A block has four
// warpgroups:
//
//   two for keys  Each keeps 64 rows of K, V, dK and dV in registers. For each tile it forms Pᵀ and
//                 dSᵀ, adds to dV and dK, and leaves dSᵀ in shared memory.
//   one for dQ    It multiplies Kᵀ · dSᵀ, which is this job's part of the tile's dQ.
//   one to copy   One thread loads. Three more take turns to add those parts up in global memory.
//
// A tile's parts are added in the order of their keys, which a counter for each tile enforces. The
// first job stores and the diagonal one converts to bf16, so there is no pass before or after.

#include "cuda/hopper/cast_tile.cuh"
#include "cuda/kernels/bias_grad.cuh"
#include "ops/attention.h"

namespace kiln::cuda::hopper {
namespace {

constexpr int kHeadSize = 64;
constexpr float kScale = 0.125F;  // 1/√64
constexpr int kQueries = 64;
constexpr int kKeys = 128;
constexpr int kJobSlots = 4;
constexpr int kQuerySlots = 4;
constexpr int kScoreSlots = 2;
constexpr int kAdders = 3;
constexpr int kKeyWarps = 8;
constexpr int kDqWarps = 4;
constexpr int kDqBytes = kQueries * kHeadSize * 4;
/// Jobs go key by key through groups of about this many heads. A job then starts long enough after
/// the one whose dQ it adds to, and a group's Q, dY and dQ still fit in L2.
constexpr int kGroupHeads = 48;

using Tile = SharedTile<64>;

/// Per query, in the order that a lane reads them: [16 columns][lane mod 4][its 4 of those
/// columns].
struct QueryStats {
  float4 lse[4][4];    ///< In base 2, negated. −∞ past the end of the row, which makes P zero.
  float4 delta[4][4];  ///< Σ dy · y

  __device__ static int index_of(int query) {
    return query / 16 * 16 + query % 8 / 2 * 4 + query % 16 / 8 * 2 + query % 2;
  }
};

struct Problem {
  CUtensorMap qkv, dy, dqkv_slabs, dqkv_tiles;
  QueryStats* stats;  ///< (batch · heads, tiles), as are the next two.
  float* dq;
  int* parts_added;
  int* next_job;
  PartialSums dbias;  ///< A row for each (batch, tile).
  int batch, heads, seq;
  int tiles;  ///< Of queries, rounded up to whole jobs.
  int group_heads;
  CastTiles cast;  ///< Takes the place of dqkv, in the kernel that casts.
};

struct alignas(16) Job {
  int batch, head;
  int first_tile;  ///< The tile on the diagonal. Negative when there are no more jobs.
  int head_tile;   ///< The index of this head's tile 0 in the arrays of tiles.

  [[nodiscard]] __device__ int column(const Problem& p, int third) const {
    return (third * p.heads + head) * kHeadSize;
  }
  [[nodiscard]] __device__ float* dbias(const Problem& p, int tile, int third) const {
    return p.dbias.row(batch * p.tiles + tile) + column(p, third);
  }
  /// The cast's rows run on from batch to batch, so a tile past the end must not be stored.
  __device__ void store_cast(const Problem& p, int tile, int third, uint32_t rows_tile,
                             uint32_t columns_tile) const {
    if (tile * kQueries < p.seq)
      p.cast.store({column(p, third), batch * p.seq + tile * kQueries}, rows_tile, columns_tile);
  }
  /// How many jobs add to a tile's dQ before this one.
  [[nodiscard]] __device__ int rank() const { return first_tile / 2; }
  [[nodiscard]] __device__ bool completes(int tile) const { return tile < first_tile + 2; }
};

struct Shared {
  Tile k[2], v[2];
  Tile q[kQuerySlots], dy[kQuerySlots];
  Tile ds[kScoreSlots][2];
  SharedTile<kDqBytes / kRowBytes> dq[kAdders];
  SharedTile<kWarpRows> outgoing[kKeyWarps][2];
  QueryStats stats[kQuerySlots];
  float2 column_sums[kKeyWarps][2][kWarp];
  Job jobs[kJobSlots];
  Ring<kJobSlots> job_ring;
  Ring<1> key_ring;
  Ring<kQuerySlots> query_ring;
  Ring<kScoreSlots> score_ring;
  Ring<kAdders> dq_ring;  ///< Here the adder announces each free buffer, the first included.
};

/// Eight lanes for each query of each head.
__global__ void prepare_kernel(const __grid_constant__ Problem p, const bf16* dy, const bf16* y,
                               const float* lse) {
  await_previous_kernel();
  const int64_t padded_seq = int64_t{p.tiles} * kQueries;
  const auto row = static_cast<uint32_t>(thread_index() / 8);
  const uint32_t head = row % p.heads;
  const uint32_t t = row / p.heads % static_cast<uint32_t>(padded_seq);
  const int64_t batch = row / p.heads / static_cast<uint32_t>(padded_seq);
  float delta = 0;
  float log_sum = INFINITY;
  if (int64_t{t} < p.seq) {
    const int64_t at = ((batch * p.seq + t) * p.heads + head) * kHeadSize + threadIdx.x % 8 * 8;
    const auto a = Pack<bf16, 8>::load(dy + at);
    const auto b = Pack<bf16, 8>::load(y + at);
    log_sum = lse[(batch * p.heads + head) * p.seq + t];
#pragma unroll
    for (int j = 0; j < 8; ++j) delta += a[j] * b[j];
  }
  delta = warp_reduce<Add, 8>(delta);
  if (threadIdx.x % 8 != 0) return;
  const int64_t tile = (batch * p.heads + head) * p.tiles + t / kQueries;
  const int index = QueryStats::index_of(static_cast<int>(t % kQueries));
  reinterpret_cast<float*>(p.stats[tile].lse)[index] = -kLog2E * log_sum;
  reinterpret_cast<float*>(p.stats[tile].delta)[index] = delta;
  if (index == 0) p.parts_added[tile] = 0;
  if (row == 0) *p.next_job = 0;
}

__device__ Job draw_job(const Problem& p) {
  const int ticket = atomicAdd(p.next_job, 1);
  const int per_head = p.tiles / 2;
  const int all_heads = p.batch * p.heads;
  if (ticket >= all_heads * per_head) return {0, 0, -1, 0};
  const int first_head = ticket / (p.group_heads * per_head) * p.group_heads;
  const int group_size = min(p.group_heads, all_heads - first_head);
  const int in_group = ticket - first_head * per_head;
  const int head = first_head + in_group % group_size;
  return {head / p.heads, head % p.heads, in_group / group_size * 2, head * p.tiles};
}

__device__ void load_operands(const Problem& p, Shared& s) {
  uint32_t step = 0;
  for (uint32_t turn = 0;; ++turn) {
    const Job job = draw_job(p);
    s.job_ring.wait_empty(turn);
    s.jobs[turn % kJobSlots] = job;
    s.job_ring.full(turn).arrive();
    if (job.first_tile < 0) return;

    s.key_ring.wait_empty(turn);
    Barrier& keys_loaded = s.key_ring.full(turn);
    keys_loaded.arrive_expecting(4 * Tile::kBytes);
    for (int half = 0; half < 2; ++half) {
      const int row = (job.first_tile + half) * kQueries;
      load_tile(s.k[half].address(), p.qkv, {job.column(p, 1), row, job.batch}, keys_loaded);
      load_tile(s.v[half].address(), p.qkv, {job.column(p, 2), row, job.batch}, keys_loaded);
    }
    for (int tile = p.tiles - 1; tile >= job.first_tile; --tile, ++step) {
      const uint32_t slot = step % kQuerySlots;
      const Coordinates at{job.column(p, 0), tile * kQueries, job.batch};
      s.query_ring.wait_empty(step);
      Barrier& loaded = s.query_ring.full(step);
      loaded.arrive_expecting(2 * Tile::kBytes + sizeof(QueryStats));
      load_tile(s.q[slot].address(), p.qkv, at, loaded);
      load_tile(s.dy[slot].address(), p.dy, at, loaded);
      load_bytes(shared_address(&s.stats[slot]), p.stats + job.head_tile + tile, sizeof(QueryStats),
                 loaded);
    }
  }
}

/// By a whole warp. The shuffles let the compiler keep the job in uniform registers.
__device__ Job take_job(Shared& s, uint32_t turn) {
  s.job_ring.wait_full(turn);
  const Job job = s.jobs[turn % kJobSlots];
  const auto uniform = [](int value) { return __shfl_sync(kAllLanes, value, 0); };
  const Job result{uniform(job.batch), uniform(job.head), uniform(job.first_tile),
                   uniform(job.head_tile)};
  s.job_ring.empty(turn).arrive_as_warp();
  return result;
}

/// d = a · tile, or a · tileᵀ, as the layout says.
template <Inner Layout>
__device__ void multiply(float (&d)[32], const Slab& a, const Tile& tile, bool add) {
#pragma unroll
  for (int step = 0; step < Slab::kSteps; ++step) {
    matmul<Layout>(d, a.step(step), operand<Layout>(tile.address(), step), add || step > 0);
  }
}

/// The stat of the column that fp32 result i lies in, from the four that its lane has read.
__device__ float stat_for(float4 four, int i) {
  const float2 two = i % 8 < 4 ? float2{four.x, four.y} : float2{four.z, four.w};
  return i % 2 == 0 ? two.x : two.y;
}

template <bool Casts>
class KeyWarp {
 public:
  __device__ KeyWarp(const Problem& problem, Shared& shared, int warp)
      : p_(problem), s_(shared), half_(warp / 4), warp_(warp) {}

  __device__ void run() {
    for (uint32_t turn = 0;; ++turn) {
      const Job job = take_job(s_, turn);
      if (job.first_tile < 0) break;
      s_.key_ring.wait_full(turn);
      Slab k = Slab::load(s_.k[half_].address(first_row()));
      Slab v = Slab::load(s_.v[half_].address(first_row()));
      s_.key_ring.empty(turn).arrive_as_warp();
      float dk[32]{};
      float dv[32]{};
      const int diagonal = job.first_tile + half_;
      for (int tile = p_.tiles - 1; tile >= diagonal; --tile, ++step_) {
        add_tile(k, v, dk, dv, tile == p_.tiles - 1, tile == diagonal);
      }
      wait_matmuls<0>();
      pin(dk);
      pin(dv);
      s_.query_ring.empty(step_ - 1).arrive_as_warp();
      if (half_ == 1) skip_tile();
      store(job, dk, dv);
    }
    if constexpr (Casts) p_.cast.ref.report(largest_);
    wait_stores_written();
  }

 private:
  [[nodiscard]] __device__ int first_row() const { return warp_ % 4 * kWarpRows; }

  /// Leaves its last matmuls in flight.
  __device__ void add_tile(Slab& k, Slab& v, float (&dk)[32], float (&dv)[32], bool first,
                           bool diagonal) {
    const uint32_t slot = step_ % kQuerySlots;
    float scores[32];
    float dp[32];
    s_.query_ring.wait_full(step_);
    begin_matmuls();
    multiply<Inner::kAlongRows>(scores, k, s_.q[slot], false);
    commit_matmuls();
    // Only once the last tile's P and dS are done with is there room in registers for dP.
    wait_matmuls<1>();
    begin_matmuls();
    multiply<Inner::kAlongRows>(dp, v, s_.dy[slot], false);
    commit_matmuls();
    if (!first) s_.query_ring.empty(step_ - 1).arrive_as_warp();

    wait_matmuls<1>();
    pin(scores);
    to_probabilities(scores, s_.stats[slot], diagonal);
    wait_matmuls<0>();
    pin(dp);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      dp[i] = scores[i] * (dp[i] - stat_for(s_.stats[slot].delta[i / 8][lane_index() % 4], i));
    }
    Slab probabilities = Slab::of(scores);
    Slab ds = Slab::of(dp);
    s_.score_ring.wait_empty(step_);
    ds.store(s_.ds[step_ % kScoreSlots][half_].address(first_row()));

    pin(probabilities.pairs);
    pin(ds.pairs);
    begin_matmuls();
    multiply<Inner::kDownColumns>(dv, probabilities, s_.dy[slot], true);
    multiply<Inner::kDownColumns>(dk, ds, s_.q[slot], true);
    commit_matmuls();
    publish_shared();
    s_.score_ring.full(step_).arrive_as_warp();
  }

  __device__ void to_probabilities(float (&scores)[32], const QueryStats& stats,
                                   bool diagonal) const {
    if (diagonal) {
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        if (first_row() + Slab::row_of(i / 2) > Slab::col_of(i / 2) + i % 2) scores[i] = -INFINITY;
      }
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const float shift = stat_for(stats.lse[i / 8][lane_index() % 4], i);
      scores[i] = fast_exp2(fmaf(scores[i], kScale * kLog2E, shift));
    }
  }

  /// The job's first queries come before all of the second half's keys.
  __device__ void skip_tile() {
    s_.query_ring.wait_full(step_);
    s_.query_ring.empty(step_).arrive_as_warp();
    s_.score_ring.wait_empty(step_);
    s_.score_ring.full(step_).arrive_as_warp();
    ++step_;
  }

  __device__ void store(const Job& job, const float (&dk)[32], const float (&dv)[32]) {
    const int tile = job.first_tile + half_;
    // A warp's two buffers are one tile of a cast.
    const auto cast_tile = [&](int index) { return s_.outgoing[4 * half_ + index][0].address(); };
    if constexpr (Casts) wait_stores_read<0>();
    named_barrier(1 + half_, kWarpgroup);  // The last job's sums and tiles have been read.
    const auto store_third = [&](int third, const float* values, float scale) {
      if constexpr (Casts) {
        const float factor = scale * p_.cast.ref.scale->factor;
        largest_ = fmaxf(largest_, scale * CastTiles::stage<DType::kE5M2>(values, factor, warp_ % 4,
                                                                          cast_tile(third - 1),
                                                                          cast_tile(third + 1)));
      } else {
        Slab::of(values, scale)
            .write<1>(p_.dqkv_slabs,
                      {job.column(p_, third), tile * kQueries + first_row(), job.batch},
                      s_.outgoing[warp_][third - 1].address());
      }
      ColumnSums columns;
      columns.add(values);
      const float2 total = columns.total();
      return float2{total.x * scale, total.y * scale};
    };
    const float2 dk_total = store_third(1, dk, kScale);
    const float2 dv_total = store_third(2, dv, 1);
    s_.column_sums[warp_][0][lane_index()] = dk_total;
    s_.column_sums[warp_][1][lane_index()] = dv_total;
    named_barrier(1 + half_, kWarpgroup);
    const int which = warp_ % 4;
    if (which >= 2) {
      if (Casts && lane_index() == 0)
        job.store_cast(p_, tile, which - 1, cast_tile(which - 2), cast_tile(which));
      return;
    }
    float2 sum{};
#pragma unroll
    for (int warp = 0; warp < 4; ++warp) {
      const float2 part = s_.column_sums[4 * half_ + warp][which][lane_index()];
      sum = {sum.x + part.x, sum.y + part.y};
    }
    reinterpret_cast<float2*>(job.dbias(p_, tile, 1 + which))[lane_index()] = sum;
  }

  const Problem& p_;
  Shared& s_;
  int half_, warp_;
  uint32_t step_ = 0;
  float largest_ = 0;
};

/// The buffer holds the earlier jobs' total, if there is one. The tile's dQ replaces it, in bf16.
__device__ void complete_dq(const Problem& p, const Job& job, int tile, float (&dq)[32],
                            const float4* earlier, uint32_t buffer, int warp) {
  if (job.rank() > 0) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float4 total = earlier[i * kWarpgroup];
      dq[4 * i] += total.x;
      dq[4 * i + 1] += total.y;
      dq[4 * i + 2] += total.z;
      dq[4 * i + 3] += total.w;
    }
    named_barrier(3, kWarpgroup);
  }
  Slab::of(dq, kScale).store_transposed(buffer, warp);
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    float sum = 0;
#pragma unroll
    for (int i = 2 * r; i < 32; i += 4) sum += dq[i] + dq[i + 1];
    sum = warp_reduce<Add, 4>(sum) * kScale;
    if (lane_index() % 4 == 0) job.dbias(p, tile, 0)[warp * kWarpRows + Slab::row_of(r)] = sum;
  }
}

constexpr uint32_t kDqRowsTile = Tile::kBytes;
constexpr uint32_t kDqColumnsTile = kDqRowsTile + CastTiles::kBytes;

/// Reads the completed tile back the right way round, and casts it into the buffer's second half.
__device__ float cast_dq(const Problem& p, uint32_t buffer, int warp) {
  named_barrier(3, kWarpgroup);
  float values[32];
  Slab::load(buffer + warp * kWarpRows * kRowBytes).widen(values);
  return CastTiles::stage<DType::kE5M2>(values, p.cast.ref.scale->factor, warp,
                                        buffer + kDqRowsTile, buffer + kDqColumnsTile);
}

template <bool Casts>
__device__ void multiply_dq(const Problem& p, Shared& s, int warp) {
  float largest = 0;
  uint32_t step = 0;
  for (uint32_t turn = 0;; ++turn) {
    const Job job = take_job(s, turn);
    if (job.first_tile < 0) break;
    s.key_ring.wait_full(turn);
    const Slab early_keys = Slab::load_transposed(s.k[0].address(), warp);
    const Slab late_keys = Slab::load_transposed(s.k[1].address(), warp);
    s.key_ring.empty(turn).arrive_as_warp();
    for (int tile = p.tiles - 1; tile >= job.first_tile; --tile, ++step) {
      float dq[32];  // Transposed: its rows are the head's channels.
      const Tile* ds = s.ds[step % kScoreSlots];
      s.score_ring.wait_full(step);
      begin_matmuls();
      multiply<Inner::kDownColumns>(dq, early_keys, ds[0], false);
      commit_matmuls();
      if (tile > job.first_tile) {
        multiply<Inner::kDownColumns>(dq, late_keys, ds[1], true);
        commit_matmuls();
      }
      wait_matmuls<0>();
      pin(dq);
      s.score_ring.empty(step).arrive_as_warp();

      s.dq_ring.empty(step).wait(step / kAdders);
      auto& buffer = s.dq[step % kAdders];
      float4* mine = reinterpret_cast<float4*>(buffer.bytes) + threadIdx.x % kWarpgroup;
      if (job.completes(tile)) {
        complete_dq(p, job, tile, dq, mine, buffer.address(), warp);
        if constexpr (Casts) largest = fmaxf(largest, cast_dq(p, buffer.address(), warp));
      } else {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          mine[i * kWarpgroup] = {dq[4 * i], dq[4 * i + 1], dq[4 * i + 2], dq[4 * i + 3]};
        }
      }
      publish_shared();
      s.dq_ring.full(step).arrive_as_warp();
    }
  }
  if constexpr (Casts) p.cast.ref.report(largest);
}

/// Jobs are drawn in order, so the awaited one is already running and this cannot deadlock.
__device__ void await_parts(const int* parts_added, int count) {
  for (int seen = 0; seen < count;) {
    asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(seen) : "l"(parts_added) : "memory");
  }
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

template <bool Casts>
__device__ void add_dq_part(const Problem& p, Shared& s, const Job& job, int tile, uint32_t step) {
  const uint32_t buffer = s.dq[step % kAdders].address();
  float* total = p.dq + int64_t{job.head_tile + tile} * (kDqBytes / 4);
  int* parts_added = p.parts_added + job.head_tile + tile;
  Barrier& ready = s.dq_ring.empty(step);
  const bool needs_total = job.completes(tile) && job.rank() > 0;
  if (!needs_total) ready.arrive();
  await_parts(parts_added, job.rank());
  if (needs_total) {
    ready.arrive_expecting(kDqBytes);
    load_bytes(buffer, total, kDqBytes, ready);
  }
  s.dq_ring.wait_full(step);
  if (job.completes(tile)) {
    if constexpr (Casts) {
      job.store_cast(p, tile, 0, buffer + kDqRowsTile, buffer + kDqColumnsTile);
    } else {
      store_tile(p.dqkv_tiles, {job.column(p, 0), tile * kQueries, job.batch}, buffer);
    }
    wait_stores_read<0>();
    return;
  }
  if (job.rank() == 0) {
    store_bytes(total, buffer, kDqBytes);
  } else {
    add_floats(total, buffer, kDqBytes);
  }
  wait_stores_written();
  asm volatile("fence.proxy.async.global; st.release.gpu.global.b32 [%0], %1;" ::"l"(parts_added),
               "r"(job.rank() + 1)
               : "memory");
}

template <bool Casts>
__device__ void add_dq_parts(const Problem& p, Shared& s, uint32_t adder) {
  uint32_t step = 0;
  for (uint32_t turn = 0;; ++turn) {
    const Job job = take_job(s, turn);
    if (job.first_tile < 0) break;
    for (int tile = p.tiles - 1; tile >= job.first_tile; --tile, ++step) {
      if (step % kAdders == adder && lane_index() == 0) add_dq_part<Casts>(p, s, job, tile, step);
      __syncwarp();
    }
  }
  wait_stores_written();
}

template <bool Casts>
__global__ void __launch_bounds__(4 * kWarpgroup, 1)
    backward_kernel(const __grid_constant__ Problem p) {
  auto& s = shared_layout<Shared>();
  if (threadIdx.x == 0) {
    s.job_ring.init(1, kKeyWarps + kDqWarps + kAdders);
    s.key_ring.init(1, kKeyWarps + kDqWarps);
    s.query_ring.init(1, kKeyWarps);
    s.score_ring.init(kKeyWarps, kDqWarps);
    s.dq_ring.init(kDqWarps, 1);
    publish_shared();
  }
  __syncthreads();
  await_previous_kernel();
  const int warp = warp_index();
  if (warp < kKeyWarps) {
    grow_registers<192>();
    KeyWarp<Casts>(p, s, warp).run();
  } else if (warp < kKeyWarps + kDqWarps) {
    shrink_registers<96>();
    multiply_dq<Casts>(p, s, warp - kKeyWarps);
  } else {
    shrink_registers<32>();
    if (const int adder = warp - kKeyWarps - kDqWarps; adder < kAdders) {
      add_dq_parts<Casts>(p, s, adder);
    } else if (lane_index() == 0) {
      load_operands(p, s);
    }
  }
}

bool launch_backward(Launch& launch, const AttentionBackward& op, const Fp8Tensor& cast) {
  if (!is_hopper(launch) || op.qkv.dtype() != DType::kBF16 || op.shape.head_size != kHeadSize ||
      !all_aligned(op.dy, op.qkv, op.y, op.dqkv)) {
    return false;
  }
  const int64_t batch = op.qkv.shape()[0];
  const int64_t seq = op.qkv.shape()[1];
  const int64_t tiles = 2 * ceil_div(seq, kKeys);
  const int64_t all_heads = batch * op.shape.heads;
  const int64_t all_tiles = all_heads * tiles;
  if (all_tiles * kQueries > INT32_MAX) return false;
  const Problem p{
      .qkv = tensor_map(op.qkv, kQueries, batch),
      .dy = tensor_map(op.dy, kQueries, batch),
      .dqkv_slabs = cast ? CUtensorMap{} : tensor_map(op.dqkv, kWarpRows, batch),
      .dqkv_tiles = cast ? CUtensorMap{} : tensor_map(op.dqkv, kQueries, batch),
      .stats = launch.scratch<QueryStats>(all_tiles),
      .dq = launch.scratch<float>(all_tiles * kQueries * kHeadSize),
      .parts_added = launch.scratch<int>(all_tiles),
      .next_job = launch.scratch<int>(1),
      .dbias = make_partial_sums(launch, batch * tiles, op.qkv.cols(), {op.dbias}, op.accumulate),
      .batch = static_cast<int>(batch),
      .heads = static_cast<int>(op.shape.heads),
      .seq = static_cast<int>(seq),
      .tiles = static_cast<int>(tiles),
      .group_heads = static_cast<int>(ceil_div(all_heads, ceil_div(all_heads, kGroupHeads))),
      .cast = cast ? CastTiles::of(cast) : CastTiles{}};
  constexpr int kPrepareThreads = 256;
  launch(prepare_kernel,
         {all_tiles * kQueries * 8 / kPrepareThreads, kPrepareThreads, 0, Start::kEarly}, p,
         op.dy.as<bf16>(), op.y.as<bf16>(), op.lse.as<float>());
  launch(cast ? backward_kernel<true> : backward_kernel<false>,
         {std::min<int64_t>(all_tiles / 2, launch.multiprocessors()), 4 * kWarpgroup,
          sizeof(Shared), Start::kEarly},
         p);
  finish_column_sums(launch, p.dbias);
  return true;
}

bool attention_backward(Launch& launch, const AttentionBackward& op) {
  return launch_backward(launch, op, {});
}

bool casting_backward(Launch& launch, const Fp8AttentionBackward& op) {
  return !op.plain.dqkv && op.plain.qkv.shape()[1] % kQueries == 0 &&
         CastTiles::can_take(op.cast) && launch_backward(launch, op.plain, op.cast);
}

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kHopper,
      {variant("hopper", attention_backward, {"heads", "head_size", "no dbias", "accumulate"}),
       variant("hopper", casting_backward,
               {"heads", "head_size", "no dbias", "accumulate", "no dqkv"})});
});

}  // namespace
}  // namespace kiln::cuda::hopper
