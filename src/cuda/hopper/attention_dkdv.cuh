#pragma once

// The warps of attention's backward pass that form the gradients of the keys and the values.

#include "cuda/hopper/attention_backward.cuh"

namespace kiln::cuda::hopper::attention {

/// A lane's part of one of a tile's stats.
class LaneStats {
 public:
  /// The matmuls keep shared memory busy, so these loads are slow, and should start early.
  __device__ explicit LaneStats(const float4 (&stat)[4][4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      asm volatile("ld.volatile.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(at_[4 * i]), "=f"(at_[4 * i + 1]), "=f"(at_[4 * i + 2]),
                     "=f"(at_[4 * i + 3])
                   : "r"(shared_address(&stat[i][lane_index() % 4]))
                   : "memory");
    }
  }
  /// That of the column that fp32 result i lies in.
  __device__ float operator[](int i) const { return at_[i / 4 * 2 + i % 2]; }

 private:
  float at_[16];
};

template <class Shared, bool Casts>
class KeyWarp {
 public:
  __device__ KeyWarp(const BackwardProblem& problem, Shared& shared, int warp)
      : p_(problem), s_(shared), half_(warp / 4), warp_(warp) {}

  __device__ void run() {
    for (uint32_t turn = 0;; ++turn) {
      const BackwardJob job = s_.jobs.take(turn);
      if (job.first_tile < 0) break;
      const int diagonal = job.first_tile + half_;
      const int* ends = p_.query_ends + (job.batch * p_.tiles + diagonal) * kQueries + first_row() +
                        lane_index() / 4;
      query_ends_ = {ends[0], ends[8]};
      s_.key_ring.wait_full(turn);
      if constexpr (Shared::kNarrow) {
        k_ = Slab::load(s_.k[half_][0].address(first_row()));
        v_ = Slab::load(s_.v[half_][0].address(first_row()));
        s_.key_ring.empty(turn).arrive_as_warp();
      }
      Sums dk{};
      Sums dv{};
      const uint32_t first_step = step_;
      for (int tile = job.last_tile, head = 0; tile >= diagonal; ++step_) {
        add_tile(dk, dv, step_ == first_step, tile, tile == diagonal);
        if (++head == p_.sizes.group) {
          head = 0;
          --tile;
        }
      }
      wait_matmuls<0>();
      pin(dk);
      pin(dv);
      s_.query_ring.empty(step_ - 1).arrive_as_warp();
      if (half_ == 1) skip_tile();
      if constexpr (Shared::kNarrow) {
        store_narrow(job, dk, dv);
      } else {
        store_wide(job, dk, dv);
        s_.key_ring.empty(turn).arrive_as_warp();
      }
    }
    if constexpr (Casts) p_.cast.ref.report(largest_);
    wait_stores_written();
  }

 private:
  static constexpr int kHeadSize = Shared::kHeadSize;
  using Sums = float[kHeadSize / 2];

  [[nodiscard]] __device__ int first_row() const { return warp_ % 4 * kWarpRows; }
  [[nodiscard]] __device__ int column(const BackwardJob& job, int which) const {
    return p_.sizes.kv_place(job.kv_head, which) * kHeadSize;
  }

  /// d = own · queriesᵀ, where `own` is K or V, in registers or in shared memory.
  __device__ static void start_product(float (&d)[32], const Slab& own, const Tile* own_tiles,
                                       const Tile* queries) {
    begin_matmuls();
    if constexpr (Shared::kNarrow) {
      multiply<Inner::kAlongRows>(d, own, queries->address(), false);
    } else {
#pragma unroll
      for (int i = 0; i < Shared::kChunks; ++i)
        multiply<Inner::kAlongRows>(d, own_tiles[i].address(), queries[i].address(), i > 0);
    }
    commit_matmuls();
  }

  /// Leaves its last matmuls in flight.
  __device__ void add_tile(Sums& dk, Sums& dv, bool first, int tile, bool diagonal) {
    const uint32_t slot = step_ % Shared::kQuerySlots;
    const auto start_sum = [](Sums& sums, Slab& factor, const Tile* queries) {
      pin(factor.pairs);
      begin_matmuls();
      multiply<Inner::kDownColumns>(sums, factor, queries->address(), true);
      commit_matmuls();
    };
    float scores[32];
    float dp[32];
    s_.query_ring.wait_full(step_);
    start_product(scores, k_, s_.k[half_], s_.q[slot]);
    // Only once the last step's P and dS are done with is there room in registers for dP. With wide
    // heads that takes until this step's P is in bf16.
    wait_matmuls<1>();
    if constexpr (Shared::kNarrow) start_product(dp, v_, s_.v[half_], s_.dy[slot]);
    if (!first) s_.query_ring.empty(step_ - 1).arrive_as_warp();

    const LaneStats lse(s_.stats[slot].lse);
    wait_matmuls<Shared::kNarrow ? 1 : 0>();
    pin(scores);
    hide_unseen(scores, tile, diagonal);
#pragma unroll
    for (int i = 0; i < 32; ++i)
      scores[i] = fast_exp2(fmaf(scores[i], kScale<kHeadSize> * kLog2E, lse[i]));
    const LaneStats delta(s_.stats[slot].delta);
    Slab probabilities;
    if constexpr (Shared::kNarrow) {
      // This wait is a loop. It keeps the assembler from moving the next one before the
      // exponentials.
      pin(scores);
      s_.score_ring.wait_empty(step_);
      wait_matmuls<0>();
      probabilities = Slab::of(scores);
    } else {
      probabilities = Slab::of(scores);
      pin(probabilities.pairs);
      start_product(dp, v_, s_.v[half_], s_.dy[slot]);
      start_sum(dv, probabilities, s_.dy[slot]);
      wait_matmuls<1>();
      probabilities.widen(scores);
    }
    pin(dp);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      dp[i] = scores[i] * (dp[i] - delta[i]);
    }
    if constexpr (!Shared::kNarrow) {  // dS takes P's registers.
      pin(dp);
      s_.score_ring.wait_empty(step_);
      wait_matmuls<0>();
      pin(dp);
    }
    Slab ds = Slab::of(dp);
    store_slab(ds, s_.ds[step_ % Shared::kScoreSlots][half_].address(first_row()));

    pin(ds.pairs);
    if constexpr (Shared::kNarrow) start_sum(dv, probabilities, s_.dy[slot]);
    start_sum(dk, ds, s_.q[slot]);
    publish_shared();
    s_.score_ring.full(step_).arrive_as_warp();
  }

  /// A key is unseen by the queries before it, and by those past its sequence or window.
  __device__ void hide_unseen(float (&scores)[32], int tile, bool diagonal) const {
    if (diagonal) {
      const int row = first_row() + Slab::row_of(0) - Slab::col_of(0);
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        if (i / 4 * 8 + i % 2 - i / 2 % 2 * 8 < row) scores[i] = -INFINITY;
      }
    }
    if (query_ends_.x >= (tile + 1) * kQueries) return;
    const int origin = tile * kQueries + Slab::col_of(0);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      if (i / 4 * 8 + i % 2 >= (i / 2 % 2 == 0 ? query_ends_.x : query_ends_.y) - origin)
        scores[i] = -INFINITY;
    }
  }

  /// The job's first queries come before all of the second half's keys.
  __device__ void skip_tile() {
    for (int head = 0; head < p_.sizes.group; ++head, ++step_) {
      s_.query_ring.wait_full(step_);
      s_.query_ring.empty(step_).arrive_as_warp();
      s_.score_ring.wait_empty(step_);
      s_.score_ring.full(step_).arrive_as_warp();
    }
  }

  /// Writes 64 channels of dK (`which` is 0) or of dV, by way of one of the warp's two buffers.
  __device__ void write(const BackwardJob& job, int which, int chunk, const float* values) const {
    const int row = (job.first_tile + half_) * kQueries + first_row();
    const int buffer = (which * Shared::kChunks + chunk) % 2;
    write_slab<1>(Slab::of(values + 32 * chunk, which == 0 ? kScale<kHeadSize> : 1), p_.dqkv_slabs,
                  {column(job, which) + chunk * kTileCols, row, job.batch},
                  s_.outgoing(half_) + buffer * Tile::kBytes + first_row() * kRowBytes);
  }

  __device__ void store_wide(const BackwardJob& job, const Sums& dk, const Sums& dv) const {
    named_barrier(1 + half_, kWarpgroup);  // No warp's matmuls still read V.
#pragma unroll
    for (int i = 0; i < 2 * Shared::kChunks; ++i)
      write(job, i / Shared::kChunks, i % Shared::kChunks, i < Shared::kChunks ? dk : dv);
    wait_stores_read<0>();
  }

  /// This also casts, and sums the columns for the bias's gradient.
  __device__ void store_narrow(const BackwardJob& job, const Sums& dk, const Sums& dv) {
    const int tile = job.first_tile + half_;
    const auto cast_tile = [&](int index) {
      return s_.outgoing(half_) + index * CastTiles::kBytes;
    };
    if constexpr (Casts) wait_stores_read<0>();
    named_barrier(1 + half_, kWarpgroup);  // The last job's sums and tiles have been read.
    const auto store_one = [&](int which, const float* values, float scale) {
      if constexpr (Casts) {
        const float factor = scale * p_.cast.ref.scale->factor;
        largest_ = fmaxf(largest_, scale * CastTiles::stage<DType::kE5M2>(values, factor, warp_ % 4,
                                                                          cast_tile(which),
                                                                          cast_tile(which + 2)));
      } else {
        write(job, which, 0, values);
      }
      if (p_.dbias.data == nullptr) return;
      ColumnSums columns;
      columns.add(values);
      const float2 total = columns.total();
      s_.column_sums[warp_][which][lane_index()] = {total.x * scale, total.y * scale};
    };
    store_one(0, dk, kScale<kHeadSize>);
    store_one(1, dv, 1);
    named_barrier(1 + half_, kWarpgroup);
    const int which = warp_ % 2;
    if (warp_ % 4 >= 2) {
      if (Casts && lane_index() == 0)
        job.store_cast(p_, tile, column(job, which), cast_tile(which), cast_tile(which + 2));
      return;
    }
    if (p_.dbias.data == nullptr) return;
    float2 sum{};
#pragma unroll
    for (int warp = 0; warp < 4; ++warp) {
      const float2 part = s_.column_sums[4 * half_ + warp][which][lane_index()];
      sum = {sum.x + part.x, sum.y + part.y};
    }
    reinterpret_cast<float2*>(job.dbias(p_, tile, column(job, which)))[lane_index()] = sum;
  }

  const BackwardProblem& p_;
  Shared& s_;
  int half_, warp_;
  uint32_t step_ = 0;
  float largest_ = 0;
  int2 query_ends_{};  ///< Of the lane's two rows.
  Slab k_{}, v_{};     ///< Only for narrow heads.
};

}  // namespace kiln::cuda::hopper::attention
