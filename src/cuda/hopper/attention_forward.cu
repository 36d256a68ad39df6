// Attention's forward pass for heads of 64 and 128, with an online softmax.
//
// A unit is 64 queries of one head. The units that share a head of keys are numbered tile by tile,
// and a job is as many neighbouring units as the block has warpgroups that multiply. So with
// grouped queries they mostly have the same keys to see. One more thread loads blocks of 128 keys
// and values for all of them, from the diagonal backwards. A warpgroup takes the softmax of one
// block while the tensor cores multiply the block before by its values.

#include "cuda/hopper/attention.cuh"
#include "cuda/hopper/wide_attention.cuh"
#include "ops/attention.h"

namespace kiln::cuda::hopper::attention {
namespace {

/// The keys and values of one set of heads take about so many bytes.
constexpr int64_t kSetBytes = 16 << 20;

struct ForwardProblem {
  CUtensorMap qkv, y;
  float* lse;
  Sizes sizes;
  JobOrder order;
  int units;
};

struct ForwardJob {
  int batch, kv_head;
  int last_unit;  ///< Warpgroup g has the unit g before it. Negative when there are no more jobs.
  int first_block, last_block;
};

template <int HeadSize>
struct ForwardShared {
  static constexpr int kChunks = HeadSize / kTileCols;
  /// Heads of 64 have an exponential for every 256 FLOPs, which takes three warpgroups to hide.
  static constexpr int kGroups = HeadSize == 64 ? 3 : 2;
  static constexpr int kWarps = 4 * kGroups;
  static constexpr int kSlots = HeadSize == 64 ? 8 : 5;

  /// Three warpgroups have no registers to spare for Q. The matmuls then read it from here, and the
  /// next job's needs a place of its own.
  static constexpr bool kQueriesStay = kGroups == 3;
  static constexpr int kQuerySlots = kQueriesStay ? 2 : 1;

  Tile q[kQuerySlots][kGroups][kChunks];
  /// Keys and values take turns. Keys lie as [chunk][half], so that a chunk's 128 rows follow each
  /// other, and values as [half][chunk].
  Tile kv[kSlots][2 * kChunks];
  SharedTile<kWarpRows> outgoing[kWarps][kChunks];
  JobQueue<ForwardJob> jobs;
  Ring<kQuerySlots> query_ring;
  Ring<kSlots> kv_ring;
};

__global__ void reset_counter_kernel(int* counter) {
  await_previous_kernel();
  *counter = 0;
}

template <int Groups>
__device__ ForwardJob draw_job(const ForwardProblem& p) {
  const auto [head, index] = p.order.draw();
  if (index < 0) return {0, 0, -1, 0, 0};
  const int batch = head / p.sizes.kv_heads;
  const int last_unit = p.units - 1 - index * Groups;
  const int first_tile = max(last_unit - Groups + 1, 0) / p.sizes.group;
  return {batch, head % p.sizes.kv_heads, last_unit,
          p.sizes.first_key(batch, first_tile * kQueries) / kKeys,
          last_unit / p.sizes.group * kQueries / kKeys};
}

template <int HeadSize>
__device__ void load_operands(const ForwardProblem& p, ForwardShared<HeadSize>& s) {
  using Shared = ForwardShared<HeadSize>;
  uint32_t step = 0;
  for (uint32_t turn = 0;; ++turn) {
    const ForwardJob job = draw_job<Shared::kGroups>(p);
    s.jobs.post(turn, job);
    if (job.last_unit < 0) return;

    s.query_ring.wait_empty(turn);
    s.query_ring.full(turn).arrive_expecting(sizeof(s.q[0]));
#pragma unroll 1
    for (int i = 0; i < Shared::kGroups * Shared::kChunks; ++i) {
      const int unit = max(job.last_unit - i / Shared::kChunks, 0);
      const int head = job.kv_head * p.sizes.group + unit % p.sizes.group;
      const int column = head * HeadSize + i % Shared::kChunks * kTileCols;
      load_tile(s.q[turn % Shared::kQuerySlots][0][0].address(64 * i), p.qkv,
                {column, unit / p.sizes.group * kQueries, job.batch}, s.query_ring.full(turn));
    }
    for (int block = job.last_block; block >= job.first_block; --block) {
#pragma unroll
      for (int which = 0; which < 2; ++which, ++step) {
        s.kv_ring.wait_empty(step);
        s.kv_ring.full(step).arrive_expecting(sizeof(s.kv[0]));
#pragma unroll
        for (int i = 0; i < 2 * Shared::kChunks; ++i) {
          const int chunk = which == 0 ? i / 2 : i % Shared::kChunks;
          const int half = which == 0 ? i % 2 : i / Shared::kChunks;
          const int column = p.sizes.kv_place(job.kv_head, which) * HeadSize + chunk * kTileCols;
          load_tile(s.kv[step % Shared::kSlots][i].address(), p.qkv,
                    {column, block * kKeys + 64 * half, job.batch}, s.kv_ring.full(step));
        }
      }
    }
  }
}

/// The softmax of a lane's two rows so far. Of fp32 result i, the row is i/2 mod 2.
template <int HeadSize>
struct OnlineSoftmax {
  static constexpr float kFactor = kScale<HeadSize> * kLog2E;
  float largest[2]{-INFINITY, -INFINITY};
  float sums[2]{};  ///< Over this lane's columns.

  /// Turns scores into e^(score − largest). Returns what earlier terms are to be multiplied by.
  __device__ float2 add(float (&scores)[64]) {
    float corrections[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float top = largest[r];
#pragma unroll
      for (int i = 2 * r; i < 64; i += 4) top = fmaxf(top, fmaxf(scores[i], scores[i + 1]));
      top = warp_reduce<Max, 4>(top);
      corrections[r] = fast_exp2((largest[r] - top) * kFactor);
      largest[r] = top;
      sums[r] *= corrections[r];
    }
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], kFactor, -kFactor * largest[i / 2 % 2]));
      sums[i / 2 % 2] += scores[i];
    }
    return {corrections[0], corrections[1]};
  }
};

template <int HeadSize>
class QueryWarp {
 public:
  using Shared = ForwardShared<HeadSize>;

  __device__ QueryWarp(const ForwardProblem& problem, Shared& shared, int warp)
      : p_(problem), s_(shared), warp_(warp) {}

  __device__ void run() {
    for (uint32_t turn = 0;; ++turn) {
      const ForwardJob job = s_.jobs.take(turn);
      if (job.last_unit < 0) break;
      const uint32_t end = step_ + 2 * (job.last_block - job.first_block + 1);
      s_.query_ring.wait_full(turn);
      q_tile_ = s_.q[turn % Shared::kQuerySlots][warp_ / 4][0].address();
      if constexpr (!Shared::kQueriesStay) {
#pragma unroll
        for (int chunk = 0; chunk < Shared::kChunks; ++chunk)
          q_[chunk] = Slab::load(q_tile_ + (64 * chunk + warp_ % 4 * kWarpRows) * kRowBytes);
        s_.query_ring.empty(turn).arrive_as_warp();
      }
      if (const int unit = job.last_unit - warp_ / 4; unit >= 0) attend(job, unit);
      if constexpr (Shared::kQueriesStay) s_.query_ring.empty(turn).arrive_as_warp();
      skip_to(end);
    }
    wait_stores_written();
  }

 private:
  /// Passes over keys and values that only the job's other units see.
  __device__ void skip_to(uint32_t end) {
    for (; step_ != end; ++step_) {
      s_.kv_ring.wait_full(step_);
      s_.kv_ring.empty(step_).arrive_as_warp();
    }
  }

  __device__ void attend(const ForwardJob& job, int unit) {
    const int first_query = unit / p_.sizes.group * kQueries;
    const int top_row = first_query + warp_ % 4 * kWarpRows;
    const int own_row = top_row + Slab::row_of(0);
    const int2 first_keys{p_.sizes.first_key(job.batch, own_row),
                          p_.sizes.first_key(job.batch, own_row + 8)};
    const int first_block =
        __shfl_sync(kAllLanes, p_.sizes.first_key(job.batch, first_query) / kKeys, 0);
    int block = first_query / kKeys;
    skip_to(step_ + 2 * (job.last_block - block));

    // Each query sees itself, so after the diagonal block no row's largest score is −∞.
    OnlineSoftmax<HeadSize> softmax;
    float scores[64];
    float y[HeadSize / 2]{};
    start_scores(scores, step_);
    wait_matmuls<0>();
    take_scores(scores, step_, block, first_keys);
    hide_later_keys(scores, own_row - block * kKeys);
    softmax.add(scores);
    Slab weights[2]{Slab::of(scores), Slab::of(scores + 32)};
    s_.kv_ring.wait_full(step_ + 1);
    for (--block; block >= first_block; --block, step_ += 2) {
      start_scores(scores, step_ + 2);
      start_adding_values(y, weights, step_ + 1);
      wait_matmuls<1>();
      take_scores(scores, step_ + 2, block, first_keys);
      const float2 correction = softmax.add(scores);
      pin(scores);
      // This wait is a loop. It keeps the assembler from moving the next one before the softmax.
      s_.kv_ring.wait_full(step_ + 3);
      finish_adding_values(y, weights, step_ + 1);
#pragma unroll
      for (int i = 0; i < HeadSize / 2; ++i) y[i] *= i / 2 % 2 == 0 ? correction.x : correction.y;
      weights[0] = Slab::of(scores);
      weights[1] = Slab::of(scores + 32);
    }
    start_adding_values(y, weights, step_ + 1);
    finish_adding_values(y, weights, step_ + 1);
    step_ += 2;
    store(y, softmax, job.batch, job.kv_head * p_.sizes.group + unit % p_.sizes.group, top_row);
  }

  __device__ void start_scores(float (&scores)[64], uint32_t step) {
    const Tile* keys = s_.kv[step % Shared::kSlots];
    s_.kv_ring.wait_full(step);
    begin_matmuls();
    if constexpr (Shared::kQueriesStay) {
      multiply<Inner::kAlongRows>(scores, q_tile_, keys->address(), false);
    } else {
#pragma unroll
      for (int chunk = 0; chunk < Shared::kChunks; ++chunk)
        multiply<Inner::kAlongRows>(scores, q_[chunk], keys[2 * chunk].address(), chunk > 0);
    }
    commit_matmuls();
  }

  /// Frees the block of keys, and hides those before a row's sequence or window.
  __device__ void take_scores(float (&scores)[64], uint32_t step, int block, int2 first_keys) {
    pin(scores);
    s_.kv_ring.empty(step).arrive_as_warp();
    if (first_keys.y <= block * kKeys) return;
    const int origin = block * kKeys + Slab::col_of(0);
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      if (i / 4 * 8 + i % 2 < (i / 2 % 2 == 0 ? first_keys.x : first_keys.y) - origin)
        scores[i] = -INFINITY;
    }
  }

  /// `row` is the lane's first, counted from the block's first key.
  __device__ static void hide_later_keys(float (&scores)[64], int row) {
    const int last_seen = row - Slab::col_of(0);
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      if (i / 4 * 8 + i % 2 - i / 2 % 2 * 8 > last_seen) scores[i] = -INFINITY;
    }
  }

  __device__ void start_adding_values(float (&y)[HeadSize / 2], Slab (&weights)[2], uint32_t step) {
    const Tile* values = s_.kv[step % Shared::kSlots];
    pin(y);
    pin(weights[0].pairs);
    pin(weights[1].pairs);
    begin_matmuls();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      multiply<Inner::kDownColumns>(y, weights[half], values[half * Shared::kChunks].address(),
                                    true);
    }
    commit_matmuls();
  }

  __device__ void finish_adding_values(float (&y)[HeadSize / 2], Slab (&weights)[2],
                                       uint32_t step) {
    wait_matmuls<0>();
    pin(y);
    pin(weights[0].pairs);
    pin(weights[1].pairs);
    s_.kv_ring.empty(step).arrive_as_warp();
  }

  __device__ void store(float (&y)[HeadSize / 2], const OnlineSoftmax<HeadSize>& softmax, int batch,
                        int head, int top_row) {
    float inverse[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float sum = warp_reduce<Add, 4>(softmax.sums[r]);
      inverse[r] = __fdividef(1, sum);
      const int row = top_row + Slab::row_of(r);
      if (p_.lse != nullptr && lane_index() % 4 == 0 && row < p_.sizes.seq) {
        p_.lse[(batch * p_.sizes.heads + head) * p_.sizes.seq + row] =
            fmaf(softmax.largest[r], kScale<HeadSize>, __logf(sum));
      }
    }
#pragma unroll
    for (int i = 0; i < HeadSize / 2; ++i) y[i] *= inverse[i / 2 % 2];
#pragma unroll
    for (int chunk = 0; chunk < Shared::kChunks; ++chunk) {
      write_slab<Shared::kChunks - 1>(Slab::of(y + 32 * chunk), p_.y,
                                      {head * HeadSize + chunk * kTileCols, top_row, batch},
                                      s_.outgoing[warp_][chunk].address());
    }
  }

  const ForwardProblem& p_;
  Shared& s_;
  int warp_;
  uint32_t step_ = 0;  ///< The ring's turn of the first keys that are not yet done with.
  uint32_t q_tile_ = 0;
  Slab q_[Shared::kChunks]{};
};

template <int HeadSize>
__global__ void __launch_bounds__((ForwardShared<HeadSize>::kGroups + 1) * kWarpgroup, 1)
    forward_kernel(const __grid_constant__ ForwardProblem p) {
  using Shared = ForwardShared<HeadSize>;
  auto& s = shared_layout<Shared>();
  if (threadIdx.x == 0) {
    s.jobs.init(Shared::kWarps);
    s.query_ring.init(1, Shared::kWarps);
    s.kv_ring.init(1, Shared::kWarps);
    publish_shared();
  }
  __syncthreads();
  await_previous_kernel();
  const int warp = warp_index();
  if (warp < Shared::kWarps) {
    grow_registers<HeadSize == 64 ? 160 : 232>();
    QueryWarp<HeadSize>(p, s, warp).run();
  } else {
    shrink_registers<HeadSize == 64 ? 32 : 40>();
    if (threadIdx.x == Shared::kWarps * kWarp) load_operands(p, s);
  }
}

template <int HeadSize>
void launch_forward(const Launch& launch, const Attention& op) {
  using Shared = ForwardShared<HeadSize>;
  const Sizes sizes = Sizes::of(op);
  const int64_t units = ceil_div(sizes.seq, kQueries) * sizes.group;
  const int64_t head_bytes = int64_t{sizes.seq} * HeadSize * 2 * 2;
  const ForwardProblem p{.qkv = tensor_map(op.qkv, kQueries, sizes.batch),
                         .y = tensor_map(op.y, kWarpRows, sizes.batch),
                         .lse = op.lse.as<float>(),
                         .sizes = sizes,
                         .order = JobOrder::of(launch, sizes, ceil_div(units, Shared::kGroups),
                                               kSetBytes / head_bytes),
                         .units = static_cast<int>(units)};
  launch(reset_counter_kernel, {1, 1, 0, Start::kEarly}, p.order.counter);
  launch(
      forward_kernel<HeadSize>,
      {p.order.blocks(launch), (Shared::kGroups + 1) * kWarpgroup, sizeof(Shared), Start::kEarly},
      p);
}

bool forward(Launch& launch, const Attention& op) {
  if (wide_attention(launch, op)) return true;
  if (!can_take(launch, op)) return false;
  op.shape.head_size == 64 ? launch_forward<64>(launch, op) : launch_forward<128>(launch, op);
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kHopper,
      {variant("hopper", forward,
               {"heads", "kv_heads", "head_size", "window", "sequence_starts", "no lse"})});
});

}  // namespace
}  // namespace kiln::cuda::hopper::attention
