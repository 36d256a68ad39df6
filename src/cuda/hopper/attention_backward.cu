// Prepares, feeds and launches the backward pass that attention_backward.cuh describes.

#include "cuda/hopper/attention_dkdv.cuh"
#include "cuda/hopper/attention_dq.cuh"
#include "cuda/hopper/wide_attention.cuh"
#include "ops/attention.h"

namespace kiln::cuda::hopper::attention {
namespace {

/// A lane for each 8 channels of each query of each head.
template <int HeadSize>
__global__ void prepare_kernel(const __grid_constant__ BackwardProblem p, const bf16* dy,
                               const bf16* y, const float* lse) {
  constexpr int kLanes = HeadSize / 8;
  constexpr int kChunks = HeadSize / kTileCols;
  await_previous_kernel();
  const Sizes& sizes = p.sizes;
  const int padded_seq = p.tiles * kQueries;
  if (thread_index() < int64_t{sizes.batch} * padded_seq) {
    const auto key = static_cast<int>(thread_index());
    p.query_ends[key] = sizes.query_end(key / padded_seq, key % padded_seq, padded_seq);
  }
  const auto row = static_cast<uint32_t>(thread_index() / kLanes);
  const uint32_t head = row % sizes.heads;
  const uint32_t t = row / sizes.heads % padded_seq;
  const int64_t batch = row / sizes.heads / padded_seq;
  const unsigned lane = threadIdx.x % kLanes;
  float delta = 0;
  float log_sum = INFINITY;
  if (int64_t{t} < sizes.seq) {
    const int64_t at = ((batch * sizes.seq + t) * sizes.heads + head) * HeadSize + lane * 8;
    const auto a = Pack<bf16, 8>::load(dy + at);
    const auto b = Pack<bf16, 8>::load(y + at);
    log_sum = lse[(batch * sizes.heads + head) * sizes.seq + t];
#pragma unroll
    for (int j = 0; j < 8; ++j) delta += a[j] * b[j];
  }
  delta = warp_reduce<Add, kLanes>(delta);
  if (lane != 0) return;
  const int64_t tile = (batch * sizes.heads + head) * p.tiles + t / kQueries;
  const int index = QueryStats::index_of(static_cast<int>(t % kQueries));
  reinterpret_cast<float*>(p.stats[tile].lse)[index] = -kLog2E * log_sum;
  reinterpret_cast<float*>(p.stats[tile].delta)[index] = delta;
  if (index < kChunks) p.parts_added[tile * kChunks + index] = 0;
  if (row == 0) *p.order.counter = 0;
}

__device__ BackwardJob draw_job(const BackwardProblem& p) {
  const auto [head, index] = p.order.draw();
  if (index < 0) return {0, 0, -1, 0};
  const int batch = head / p.sizes.kv_heads;
  const int end = p.query_ends[batch * p.tiles * kQueries + (index + 1) * kKeys - 1];
  return {batch, head % p.sizes.kv_heads, 2 * index, (end - 1) / kQueries};
}

template <class Shared>
__device__ void load_operands(const BackwardProblem& p, Shared& s) {
  // `place` counts heads from the start of the tensor's row.
  const auto load_head = [](const Tile* to, const CUtensorMap& map, int place, int tile, int batch,
                            Barrier& loaded) {
#pragma unroll
    for (int chunk = 0; chunk < Shared::kChunks; ++chunk) {
      load_tile(to[chunk].address(), map,
                {place * Shared::kHeadSize + chunk * kTileCols, tile * kQueries, batch}, loaded);
    }
  };
  uint32_t step = 0;
  for (uint32_t turn = 0;; ++turn) {
    const BackwardJob job = draw_job(p);
    s.jobs.post(turn, job);
    if (job.first_tile < 0) return;

    s.key_ring.wait_empty(turn);
    Barrier& keys_loaded = s.key_ring.full(turn);
    keys_loaded.arrive_expecting(2 * sizeof(s.k));
    for (int half = 0; half < 2; ++half) {
      const int tile = job.first_tile + half;
      load_head(s.k[half], p.qkv, p.sizes.kv_place(job.kv_head, 0), tile, job.batch, keys_loaded);
      load_head(s.v[half], p.qkv, p.sizes.kv_place(job.kv_head, 1), tile, job.batch, keys_loaded);
    }
    job.for_each_step(p, [&](int tile, int head) {
      const uint32_t slot = step % Shared::kQuerySlots;
      s.query_ring.wait_empty(step);
      Barrier& loaded = s.query_ring.full(step++);
      loaded.arrive_expecting(2 * sizeof(s.q[0]) + sizeof(QueryStats));
      load_head(s.q[slot], p.qkv, head, tile, job.batch, loaded);
      load_head(s.dy[slot], p.dy, head, tile, job.batch, loaded);
      load_bytes(shared_address(&s.stats[slot]), p.stats + job.tile_index(p, tile, head),
                 sizeof(QueryStats), loaded);
    });
  }
}

template <class Shared, bool Casts>
__global__ void __launch_bounds__(4 * kWarpgroup, 1)
    backward_kernel(const __grid_constant__ BackwardProblem p) {
  auto& s = shared_layout<Shared>();
  if (threadIdx.x == 0) {
    s.jobs.init(kKeyWarps + kDqWarps + Shared::kAdders);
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
    grow_registers<Shared::kNarrow ? 192 : 208>();
    KeyWarp<Shared, Casts>(p, s, warp).run();
  } else if (warp < kKeyWarps + kDqWarps) {
    shrink_registers<Shared::kNarrow ? 96 : 64>();
    DqWarp<Shared, Casts>(p, s, warp - kKeyWarps).run();
  } else {
    shrink_registers<32>();
    if (const int adder = warp - kKeyWarps - kDqWarps; adder < Shared::kAdders) {
      add_dq_parts<Casts>(p, s, adder);
    } else if (adder == Shared::kAdders && lane_index() == 0) {
      load_operands(p, s);
    }
  }
}

template <class Shared, bool Casts = false>
void launch_backward(const Launch& launch, const AttentionBackward& op,
                     const Fp8Tensor& cast = {}) {
  const Sizes sizes = Sizes::of(op);
  const int64_t blocks = ceil_div(sizes.seq, kKeys);
  const int64_t row_tiles = sizes.batch * 2 * blocks;
  const int64_t all_tiles = row_tiles * sizes.heads;
  const bool sums_columns = Shared::kNarrow && op.dbias;
  // With about three jobs for each multiprocessor in a set, a job starts long enough after the one
  // whose dQ it adds to, and the set's Q, dY and dQ still mostly stay in L2.
  const int64_t largest_set = int64_t{3} * launch.multiprocessors() / blocks;
  const BackwardProblem p{
      .qkv = tensor_map(op.qkv, kQueries, sizes.batch),
      .dy = tensor_map(op.dy, kQueries, sizes.batch),
      .dqkv_slabs = Casts ? CUtensorMap{} : tensor_map(op.dqkv, kWarpRows, sizes.batch),
      .dqkv_tiles = Casts ? CUtensorMap{} : tensor_map(op.dqkv, kQueries, sizes.batch),
      .stats = launch.scratch<QueryStats>(all_tiles),
      .dq = launch.scratch<float>(all_tiles * kQueries * Shared::kHeadSize),
      .parts_added = launch.scratch<int>(all_tiles * Shared::kChunks),
      .query_ends = launch.scratch<int>(row_tiles * kQueries),
      .dbias = sums_columns
                   ? make_partial_sums(launch, row_tiles, op.qkv.cols(), {op.dbias}, op.accumulate)
                   : PartialSums{},
      .sizes = sizes,
      .order = JobOrder::of(launch, sizes, blocks, largest_set),
      .tiles = static_cast<int>(2 * blocks),
      .cast = Casts ? CastTiles::of(cast) : CastTiles{}};
  constexpr int kPrepareThreads = 256;
  launch(prepare_kernel<Shared::kHeadSize>,
         {all_tiles * kQueries * (Shared::kHeadSize / 8) / kPrepareThreads, kPrepareThreads, 0,
          Start::kEarly},
         p, op.dy.as<bf16>(), op.y.as<bf16>(), op.lse.as<float>());
  launch(backward_kernel<Shared, Casts>,
         {p.order.blocks(launch), 4 * kWarpgroup, sizeof(Shared), Start::kEarly}, p);
  sums_columns ? finish_column_sums(launch, p.dbias)
               : sum_columns(launch, {op.dqkv, op.dbias, op.accumulate});
}

bool backward(Launch& launch, const AttentionBackward& op) {
  if (wide_attention_backward(launch, op)) return true;
  if (!can_take(launch, op) || !all_aligned(op.dy, op.dqkv)) return false;
  op.shape.head_size == 64 ? launch_backward<BackwardShared<64>>(launch, op)
                           : launch_backward<BackwardShared<128>>(launch, op);
  return true;
}

bool casting_backward(Launch& launch, const Fp8AttentionBackward& op) {
  const AttentionBackward& plain = op.plain;
  if (!can_take(launch, plain) || plain.shape.head_size != 64 || !all_aligned(plain.dy) ||
      plain.dqkv || plain.qkv.shape()[1] % kQueries != 0 || !CastTiles::can_take(op.cast))
    return false;
  launch_backward<BackwardShared<64>, true>(launch, plain, op.cast);
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kHopper,
                 {variant("hopper", backward,
                          {"heads", "kv_heads", "head_size", "window", "sequence_starts",
                           "no dbias", "accumulate"}),
                  variant("hopper", casting_backward,
                          {"heads", "head_size", "no dbias", "accumulate", "no dqkv"})});
});

}  // namespace
}  // namespace kiln::cuda::hopper::attention
