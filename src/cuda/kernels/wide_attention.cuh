// Flash attention for heads of 256 and 512, without atomics.
//
// A warpgroup's registers hold 64 × 256 sums, and no more. So each of y, dQ, dK and dV has a sweep
// of its own, and all four are alike. A block owns some tokens, and steps through the tiles of 64
// others that they meet. In a step, two of the others' matrices arrive in turn:
//
//   result  first product  second product  sum
//   y       Q · Kᵀ                         P · V
//   dV      K · Qᵀ                         Pᵀ · dY
//   dQ      dY · Vᵀ        Q · Kᵀ          dS · K
//   dK      V · dYᵀ        K · Qᵀ          dSᵀ · Q
//
// With heads of 256, each of the block's two warpgroups has 64 tokens. With heads of 512 they have
// the same tokens, and each half of the channels.
#pragma once

#include "cuda/kernels/attention_sizes.cuh"
#include "cuda/kernels/bias_grad.cuh"
#include "cuda/kernels/tile_pipeline.cuh"
#include "ops/attention.h"

namespace kiln::cuda::wide {

inline constexpr int kThreads = 2 * kWarpgroup;
inline constexpr int kRows = kTileCols;
inline constexpr int kSumTiles = 4;
inline constexpr int kMostSlots = 4;

enum class Result : uint8_t { kY, kDq, kDk, kDv };

/// For a tile of one head's queries.
struct QueryStats {
  float lse[kRows];    ///< In base 2, negated. −∞ past the end of the row, which makes P zero.
  float delta[kRows];  ///< Σ dy · y
};

struct Problem {
  template <class TypedOp>
  explicit Problem(const TypedOp& op)
      : sizes(AttentionSizes::of(op)),
        padded_seq(static_cast<int>(round_up(sizes.seq, 2 * kRows))),
        scale(1 / std::sqrt(static_cast<float>(op.shape.head_size))),
        qkv(op.qkv.template as<bf16>()),
        y(op.y.template as<bf16>()),
        lse(op.lse.template as<float>()) {}

  [[nodiscard]] __device__ QueryStats* stats_of(int batch, int head, int t) const {
    return stats + ((int64_t{batch} * sizes.heads + head) * padded_seq + t) / kRows;
  }

  AttentionSizes sizes;
  int padded_seq;
  float scale;
  bf16 *qkv, *y;
  float* lse;
  // Only the backward pass has these.
  bf16* dy = nullptr;
  bf16* dqkv = nullptr;
  QueryStats* stats = nullptr;
  int* query_ends = nullptr;  ///< For each key of the padded rows.
};

template <class Mma>
struct Shared {
  SquareTile tiles[Mma::kSharedTiles];
  QueryStats stats[kMostSlots];
};

/// 64 tokens of one head, in qkv or in dy.
struct Source {
  bool is_dy;
  int batch;
  int place;  ///< Among the tensor's heads.
  int first;
};

/// The tokens that a block owns.
template <int Size>
inline constexpr int kBlockRows = Size == kSumTiles * kTileCols ? 2 * kRows : kRows;

template <class Mma, int Size, Result Which>
class Sweep {
 public:
  static constexpr bool kOwnsKeys = Which == Result::kDk || Which == Result::kDv;
  static constexpr int kOwned = kBlockRows<Size>;
  static constexpr int kTiles = Size / kTileCols;
  static constexpr int kOwnMatrices = Which == Result::kDq || Which == Result::kDk ? 2 : 1;
  /// Without room in shared memory, the own matrices are read through the caches at each step.
  static constexpr int kOwnTiles = Mma::kReadsShared ? kOwnMatrices * kOwned / kRows * kTiles : 0;
  static constexpr int kSlots = std::min((Mma::kSharedTiles - kOwnTiles) / kTiles, kMostSlots);

  /// Blocks are numbered so that the longest come first.
  __device__ Sweep(const Problem& p, int block)
      : p_(p), s_(shared_layout<Shared<Mma>>()), warp_(warp_index()) {
    const AttentionSizes& sizes = p.sizes;
    const int heads = kOwnsKeys ? sizes.kv_heads : sizes.heads;
    const int along = block / heads / sizes.batch;
    head_ = block % heads;
    batch_ = block / heads % sizes.batch;
    first_ = (kOwnsKeys ? along : (sizes.seq - 1) / kOwned - along) * kOwned;
    end_seen_ = min(kOwnsKeys ? seen_by(first_ + kOwned - 1).y : first_ + kOwned, sizes.seq);
    first_seen_ = seen_by(first_).x / kRows * kRows;
    other_head_ = kOwnsKeys ? head_ * sizes.group : head_ / sizes.group;
  }

  /// By a block that fetches for itself.
  __device__ void run() {
    Step fetched{first_seen_};
    const auto fetch = [&](int index, int slot) {
      const int which = index % 2;
      fetch_tiles<kTiles, kThreads>(other_tile(slot, 0), rows_of(other(fetched, which)));
      if (const QueryStats* stats = stats_for(fetched, which)) fetch_struct(s_.stats[slot], stats);
      if (which == 1) advance(fetched);
    };
    FetchRing<Mma, kSlots, decltype(fetch)> ring(
        2 * ((end_seen_ - first_seen_ + kRows - 1) / kRows) * members(), fetch);
    consume(ring);
  }

  /// Calls body(where it goes, its source) for each of the own matrices that shared memory holds.
  template <class Body>
  __device__ void for_each_own(const Body& body) const {
#pragma unroll
    for (int i = 0; i < kOwnTiles / kTiles; ++i) {
      Source source = own(i % kOwnMatrices);
      source.first += i / kOwnMatrices * kRows;
      body(s_.tiles[i * kTiles].address(), source);
    }
  }

  /// Calls body(source, its QueryStats or null) for each of the others' matrices in turn.
  template <class Body>
  __device__ void for_each_other(const Body& body) const {
    for (Step step{first_seen_}; step.first < end_seen_; advance(step)) {
#pragma unroll
      for (int which = 0; which < 2; ++which) body(other(step, which), stats_for(step, which));
    }
  }

  [[nodiscard]] __device__ uint32_t other_tile(int slot, int tile) const {
    return s_.tiles[kOwnTiles + slot * kTiles + tile].address();
  }

  /// By the two warpgroups, with a `ring` that acts like FetchRing.
  template <class Ring>
  __device__ void consume(Ring& ring) {
    const int group_row = first_ + warp_row() / kRows * kRows;
    const int2 by_group{seen_by(group_row).x - kRows, seen_by(group_row + kRows - 1).y};
#pragma unroll
    for (int r = 0; r < 2; ++r) seen_[r] = seen_by(own_row(r));
    if constexpr (Which == Result::kDq) load_own_stats();
    TileSum sums[kSumTiles]{};
    for (Step step{first_seen_}; step.first < end_seen_; advance(step)) {
      // At the diagonal and at the window's edge, a tile concerns only one of the warpgroups.
      if (__any_sync(kAllLanes, step.first <= by_group.x || step.first >= by_group.y) != 0) {
        for (int which = 0; which < 2; ++which, ring()) ring.await();
        continue;
      }
      TileSum first{};
      TileSum second{};
      int slot = ring.await();
      Mma::run([&] { add_products(first, 0, slot); }, ring, first);
      slot = ring.await();
      if constexpr (kOwnMatrices == 2)
        Mma::run([&] { add_products(second, 1, slot); }, ring, second);
      hide_unseen(kOwnMatrices == 2 ? second : first, step.first);
      weigh(first, second, s_.stats[slot], sums);
      Slab weights = Slab::of(first);
      Mma::run(
          [&] {
#pragma unroll
            for (int i = 0; i < kSumTiles; ++i)
              Mma::template add<Inner::kDownColumns>(sums[i], weights,
                                                     other_tile(slot, first_sum_tile() + i));
          },
          [&] {
            if constexpr (kOwnMatrices == 1) ring();
          },
          sums, weights);
    }
    store(sums);
  }

 private:
  /// A tile of other tokens, and which of their heads.
  struct Step {
    int first;
    int member = 0;
  };

  __device__ void advance(Step& step) const {
    if (++step.member == members()) step = {step.first + kRows};
  }

  /// The query heads that a step goes through for each tile.
  [[nodiscard]] __device__ int members() const { return kOwnsKeys ? p_.sizes.group : 1; }
  [[nodiscard]] __device__ int first_sum_tile() const {
    return kOwned == kRows ? warp_ / 4 * kSumTiles : 0;
  }
  /// Counted from the block's first.
  [[nodiscard]] __device__ int warp_row() const { return warp_ * kWarpRows % kOwned; }
  [[nodiscard]] __device__ int own_row(int r) const {
    return first_ + warp_row() + Slab::row_of(r);
  }

  /// The first and the end of the other tokens that an own one meets.
  [[nodiscard]] __device__ int2 seen_by(int t) const {
    if constexpr (kOwnsKeys) return {t, p_.query_ends[int64_t{batch_} * p_.padded_seq + t]};
    return {p_.sizes.first_key(batch_, t), t + 1};
  }

  /// The head at `place` in a tensor with so many `heads`.
  [[nodiscard]] __device__ Rows head_in(bf16* tensor, int heads, int place, int first) const {
    const int64_t stride = int64_t{heads} * Size;
    return {tensor + batch_ * stride * p_.sizes.seq + place * Size, stride, first, p_.sizes.seq};
  }
  [[nodiscard]] __device__ Rows in_qkv(bf16* tensor, int place, int first) const {
    return head_in(tensor, p_.sizes.kv_place(0, 2), place, first);
  }
  /// Queries or keys, or else what goes with them: dy or the values.
  [[nodiscard]] __device__ Source source_of(bool of_keys, bool is_partner, int head,
                                            int first) const {
    return {!of_keys && is_partner, batch_,
            of_keys ? p_.sizes.kv_place(head, is_partner ? 1 : 0) : head, first};
  }

  [[nodiscard]] __device__ Rows rows_of(const Source& source) const {
    return source.is_dy ? head_in(p_.dy, p_.sizes.heads, source.place, source.first)
                        : in_qkv(p_.qkv, source.place, source.first);
  }

  [[nodiscard]] __device__ Source own(int which) const {
    return source_of(kOwnsKeys, which + 1 < kOwnMatrices, head_, first_);
  }

  [[nodiscard]] __device__ Source other(const Step& step, int which) const {
    return source_of(!kOwnsKeys, which + kOwnMatrices == 2, other_head_ + step.member, step.first);
  }

  [[nodiscard]] __device__ const QueryStats* stats_for(const Step& step, int which) const {
    return kOwnsKeys && which == 1 ? p_.stats_of(batch_, other_head_ + step.member, step.first)
                                   : nullptr;
  }

  __device__ void add_products(TileSum& d, int which, int slot) const {
    // Hoisted out of the steps, the descriptors of all own tiles would crowd the registers.
    uint32_t own_tiles = s_.tiles[(warp_row() / kRows * kOwnMatrices + which) * kTiles].address();
    asm volatile("" : "+r"(own_tiles));
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      if constexpr (Mma::kReadsShared) {
        Mma::template add<Inner::kAlongRows>(d, own_tiles + tile * SquareTile::kBytes,
                                             other_tile(slot, tile));
      } else {
        Mma::template add<Inner::kAlongRows>(
            d, read_rows(rows_of(own(which)).from(warp_row(), tile * kTileCols)),
            other_tile(slot, tile));
      }
    }
  }

  __device__ void hide_unseen(TileSum& scores, int first_col) const {
    if (seen_[1].x <= first_col && seen_[0].y >= first_col + kRows) return;
#pragma unroll
    for (int i = 0; i < 2 * Slab::kPairs; ++i) {
      const int col = first_col + Slab::col_of(i / 2) + i % 2;
      if (col < seen_[i / 2 % 2].x || col >= seen_[i / 2 % 2].y) scores[i] = -INFINITY;
    }
  }

  __device__ void load_own_stats() {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const QueryStats& stats = *p_.stats_of(batch_, head_, own_row(r));
      shift_[r] = stats.lse[own_row(r) % kRows];
      total_[r] = stats.delta[own_row(r) % kRows];
    }
  }

  /// Turns the step's products into the weights of its sum, in `first`.
  __device__ void weigh(TileSum& first, TileSum& second, const QueryStats& stats,
                        TileSum (&sums)[kSumTiles]) {
    const float factor = p_.scale * kLog2E;
    TileSum& scores = kOwnMatrices == 2 ? second : first;
    if constexpr (Which == Result::kY) follow_largest(scores, factor, sums);
    if constexpr (kOwnsKeys) {
      for_each_column(stats.lse, [&](int i, float shift) {
        scores[i] = fast_exp2(fmaf(scores[i], factor, shift));
      });
    } else {
#pragma unroll
      for (int i = 0; i < 2 * Slab::kPairs; ++i) {
        scores[i] = fast_exp2(fmaf(scores[i], factor, shift_[i / 2 % 2]));
        if constexpr (Which == Result::kY) total_[i / 2 % 2] += scores[i];
        if constexpr (Which == Result::kDq) first[i] = scores[i] * (first[i] - total_[i / 2 % 2]);
      }
    }
    if constexpr (Which == Result::kDk)
      for_each_column(stats.delta,
                      [&](int i, float delta) { first[i] = scores[i] * (first[i] - delta); });
  }

  /// The online softmax. A row's shift moves only when a weight would exceed 2⁸, which spares most
  /// steps the scaling of 128 sums.
  __device__ void follow_largest(const TileSum& scores, float factor, TileSum (&sums)[kSumTiles]) {
    float correction[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float top = -INFINITY;
#pragma unroll
      for (int i = 2 * r; i < 2 * Slab::kPairs; i += 4)
        top = fmaxf(top, fmaxf(scores[i], scores[i + 1]));
      const float wanted = -factor * warp_reduce<Max, 4>(top);
      const float shift = wanted + 8 < shift_[r] ? wanted : shift_[r];
      correction[r] = fast_exp2(shift - shift_[r]);
      shift_[r] = shift;
      total_[r] *= correction[r];
    }
    if (__any_sync(kAllLanes, static_cast<int>(correction[0] * correction[1] != 1)) != 0)
      scale_rows(sums, correction);
  }

  __device__ static void scale_rows(TileSum (&sums)[kSumTiles], const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < kSumTiles * 2 * Slab::kPairs; ++i)
      sums[i / (2 * Slab::kPairs)][i % (2 * Slab::kPairs)] *= factors[i / 2 % 2];
  }

  __device__ void store(TileSum (&sums)[kSumTiles]) const {
    const AttentionSizes& sizes = p_.sizes;
    float factors[2]{p_.scale, p_.scale};
    if constexpr (Which == Result::kY) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float total = warp_reduce<Add, 4>(total_[r]);
        factors[r] = __fdividef(1, total);
        if (p_.lse != nullptr && lane_index() % 4 == 0 && first_sum_tile() == 0 &&
            own_row(r) < sizes.seq)
          p_.lse[(int64_t{batch_} * sizes.heads + head_) * sizes.seq + own_row(r)] =
              logf(total) - shift_[r] / kLog2E;
      }
    }
    if constexpr (Which != Result::kDv) scale_rows(sums, factors);
    const int place = kOwnsKeys ? sizes.kv_place(head_, Which == Result::kDv ? 1 : 0) : head_;
    const Rows to = Which == Result::kY ? head_in(p_.y, sizes.heads, place, first_)
                                        : in_qkv(p_.dqkv, place, first_);
#pragma unroll
    for (int i = 0; i < kSumTiles; ++i)
      write_rows(Slab::of(sums[i]), to.from(warp_row(), (first_sum_tile() + i) * kTileCols));
  }

  const Problem& p_;
  Shared<Mma>& s_;
  int warp_;
  int batch_ = 0;
  int head_ = 0;        ///< Of queries or of keys.
  int first_ = 0;       ///< The block's first token.
  int first_seen_ = 0;  ///< The first token of the first step.
  int end_seen_ = 0;
  int other_head_ = 0;  ///< The first head of the others.
  // These are for the lane's two rows.
  int2 seen_[2]{};
  float shift_[2]{1e30F, 1e30F};  ///< A query's weights are 2^(scaled score + shift).
  float total_[2]{};              ///< The sum of the lane's weights; in the backward pass, delta.
};

/// How a block gets its tiles on any card: its threads fetch them between their matmuls.
struct SelfFed {
  using Mma = WarpMma;
  static constexpr int kBlockThreads = kThreads;
  static constexpr int64_t kSharedBytes = sizeof(Shared<Mma>);

  SelfFed(const Launch& /*launch*/, const Tensor& /*qkv*/, const Tensor& /*dy*/) {}

  template <class AnySweep>
  __device__ void run(AnySweep sweep) const {
    sweep.run();
  }
};

template <class Feed, int Size>
__global__ void __launch_bounds__(Feed::kBlockThreads, 1)
    forward_kernel(const __grid_constant__ Feed feed, const __grid_constant__ Problem p) {
  await_previous_kernel();
  feed.run(Sweep<typename Feed::Mma, Size, Result::kY>(p, static_cast<int>(blockIdx.x)));
}

/// A warp for each head of each token of the padded rows.
template <class Feed, int Size>
__global__ void stats_kernel(const __grid_constant__ Problem p) {
  await_previous_kernel();
  const AttentionSizes& sizes = p.sizes;
  if (const auto key = static_cast<int>(thread_index());
      thread_index() < int64_t{sizes.batch} * p.padded_seq)
    p.query_ends[key] = sizes.query_end(key / p.padded_seq, key % p.padded_seq, p.padded_seq);
  const auto index = static_cast<int>(thread_index() / kWarp);
  const int head = index % sizes.heads;
  const int t = index / sizes.heads % p.padded_seq;
  const int batch = index / sizes.heads / p.padded_seq;
  float delta = 0;
  float lse = INFINITY;
  if (t < sizes.seq) {
    const int64_t at =
        ((int64_t{batch} * sizes.seq + t) * sizes.heads + head) * Size + 8 * lane_index();
    lse = p.lse[(int64_t{batch} * sizes.heads + head) * sizes.seq + t];
#pragma unroll
    for (int col = 0; col < Size; col += 8 * kWarp) {
      const Bf16Pack dy = Bf16Pack::load(p.dy + at + col);
      const Bf16Pack y = Bf16Pack::load(p.y + at + col);
#pragma unroll
      for (int i = 0; i < 8; ++i) delta += dy[i] * y[i];
    }
  }
  delta = warp_reduce<Add>(delta);
  if (lane_index() != 0) return;
  QueryStats& stats = *p.stats_of(batch, head, t);
  stats.lse[t % kRows] = -kLog2E * lse;
  stats.delta[t % kRows] = delta;
}

/// One launch has all three sweeps, so that the shorter blocks of dQ fill the gaps at the end.
template <class Feed, int Size>
__global__ void __launch_bounds__(Feed::kBlockThreads, 1)
    backward_kernel(const __grid_constant__ Feed feed, const __grid_constant__ Problem p,
                    int key_blocks) {
  using Mma = typename Feed::Mma;
  await_previous_kernel();
  const auto block = static_cast<int>(blockIdx.x);
  if (block >= 2 * key_blocks) {
    feed.run(Sweep<Mma, Size, Result::kDq>(p, block - 2 * key_blocks));
  } else if (block % 2 == 0) {
    feed.run(Sweep<Mma, Size, Result::kDk>(p, block / 2));
  } else {
    feed.run(Sweep<Mma, Size, Result::kDv>(p, block / 2));
  }
}

/// Calls `body` with the head size as a constant and a head's blocks, if the kernels can take the
/// op.
template <class Feed, class TypedOp, class Body>
bool with_head_size(const Launch& launch, const TypedOp& op, const Body& body) {
  const int64_t rows = op.qkv.shape()[0];
  const int64_t seq = op.qkv.shape()[1];
  if (op.qkv.dtype() != DType::kBF16 || !all_aligned(op.qkv, op.y) ||
      Feed::kSharedBytes > launch.gpu().shared_bytes() ||
      rows * round_up(seq, 2 * kRows) * op.shape.heads > INT32_MAX)
    return false;
  if (op.shape.head_size == 256) body(Constant<256>{}, rows * ceil_div(seq, kBlockRows<256>));
  if (op.shape.head_size == 512) body(Constant<512>{}, rows * ceil_div(seq, kBlockRows<512>));
  return op.shape.head_size == 256 || op.shape.head_size == 512;
}

template <class Feed>
bool forward(Launch& launch, const Attention& op) {
  return with_head_size<Feed>(launch, op, [&]<int Size>(Constant<Size>, int64_t blocks) {
    launch(forward_kernel<Feed, Size>,
           {blocks * op.shape.heads, Feed::kBlockThreads, Feed::kSharedBytes, Start::kEarly},
           {launch, op.qkv, op.y}, Problem(op));
  });
}

template <class Feed>
bool backward(Launch& launch, const AttentionBackward& op) {
  return all_aligned(op.dy, op.dqkv) &&
         with_head_size<Feed>(launch, op, [&]<int Size>(Constant<Size>, int64_t blocks) {
           Problem p(op);
           const int64_t tokens = int64_t{p.sizes.batch} * p.padded_seq;
           p.dy = op.dy.as<bf16>();
           p.dqkv = op.dqkv.as<bf16>();
           p.stats = launch.scratch<QueryStats>(tokens / kRows * op.shape.heads);
           p.query_ends = launch.scratch<int>(tokens);
           launch(stats_kernel<Feed, Size>,
                  {tokens * op.shape.heads * kWarp / kThreads, kThreads, 0, Start::kEarly}, p);
           launch(backward_kernel<Feed, Size>,
                  {blocks * (op.shape.heads + 2 * op.shape.kv_heads), Feed::kBlockThreads,
                   Feed::kSharedBytes, Start::kEarly},
                  {launch, op.qkv, op.dy}, p, static_cast<int>(blocks * op.shape.kv_heads));
           sum_columns(launch, {op.dqkv, op.dbias, op.accumulate});
         });
}

}  // namespace kiln::cuda::wide
