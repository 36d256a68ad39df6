// The delta rule on the tensor cores, in chunks of 64 tokens, for bf16 and heads of 128.
//
// With G the running sum of g in a chunk, a state decays by a_i = e^G_i from the chunk's entry to
// token i, by D_ij = e^(G_i − G_j) from token j to token i, and by c_j from token j to the exit.
// Each is 0 across the start of a sequence, so packed rows cost nothing more. With S the entry's
// state:
//
//   T = (I + A)⁻¹, where A_ij = β_i · D_ij · k_i·k_j for j < i     P = D ∘ Q·Kᵀ
//   U = T · β(V − a·K·S)        Y = a·Q·S + P·U        the exit's state = a_63 · S + Kᵀ · c·U
//
// T and P need no state, so one kernel forms them for all chunks at once. Another then goes along
// each row. It holds Sᵀ in registers and works on transposes throughout, so that each product is
// the left operand of the next, and each warp needs only its own 16 channels of the values.
#pragma once

#include "cuda/kernels/delta_operands.cuh"
#include "cuda/kernels/tile_pipeline.cuh"

namespace kiln::cuda::delta {

inline constexpr int kChunk = kTileCols;
inline constexpr int kSize = 128;  ///< Of the heads.
inline constexpr int kHalves = kSize / kTileCols;
inline constexpr int kThreads = kHalves * kWarpgroup;

/// The gates of one head in one chunk. Tokens past the end of the row have β = 0 and g = 0.
struct alignas(16) ChunkGates {
  float beta[kChunk];
  float from_entry[kChunk];  ///< a
  float to_exit[kChunk];     ///< c
  float total[kChunk];       ///< G, in base 2.
  int first[kChunk];         ///< Where a token's sequence begins, counted from the chunk's start.

  [[nodiscard]] __device__ float across() const { return from_entry[kChunk - 1]; }
  /// D_ij, for j ≤ i.
  [[nodiscard]] __device__ float between(int i, int j) const {
    return j >= first[i] ? fast_exp2(total[i] - total[j]) : 0;
  }
};

struct Problem {
  Problem(const Launch& launch, const DeltaOperands<bf16>& operands)
      : op(operands),
        chunks(static_cast<int>(ceil_div(op.seq, kChunk))),
        gates(launch.scratch<ChunkGates>(count())),
        squares(launch.scratch<bf16>(count() * 2 * kChunk * kChunk)) {}

  [[nodiscard]] int64_t count() const { return op.batch * op.shape.value_heads * chunks; }

  DeltaOperands<bf16> op;
  int chunks;  ///< In a row.
  ChunkGates* gates;
  bf16* squares;  ///< T and then P for each chunk.
  // Only the backward pass has these.
  bf16* updates = nullptr;  ///< U, laid out like y.
  bf16* states = nullptr;   ///< Sᵀ as each chunk is entered.
  bf16* dstates = nullptr;  ///< The gradient of Sᵀ as each chunk is left.
};

/// One value head's part of one chunk.
struct Chunk {
  [[nodiscard]] __device__ int64_t index() const {
    return (int64_t{batch} * p.op.shape.value_heads + head) * p.chunks + number;
  }
  [[nodiscard]] __device__ int64_t token(int i) const {
    return int64_t{batch} * p.op.seq + number * kChunk + i;
  }
  [[nodiscard]] __device__ bool has(int i) const { return number * kChunk + i < p.op.seq; }

  /// In qkv or its gradient.
  [[nodiscard]] __device__ Rows queries(bf16* qkv) const {
    return rows(qkv, p.op.shape.qkv_width(), key_head * kSize);
  }
  [[nodiscard]] __device__ Rows keys(bf16* qkv) const {
    return queries(qkv + p.op.shape.key_width());
  }
  [[nodiscard]] __device__ Rows values(bf16* qkv) const {
    return rows(qkv, p.op.shape.qkv_width(), p.op.shape.value_column(head));
  }
  /// In a tensor that lies like y.
  [[nodiscard]] __device__ Rows outputs(bf16* y) const {
    return rows(y, p.op.shape.value_width(), head * kSize);
  }
  [[nodiscard]] __device__ Rows inverse() const {
    return {p.squares + index() * 2 * kChunk * kChunk, kChunk, 0, 2 * kChunk};
  }
  [[nodiscard]] __device__ Rows scores() const { return inverse().from(kChunk); }
  [[nodiscard]] __device__ Rows state(bf16* states) const {
    return {states + index() * kSize * kSize, kSize, 0, kSize};
  }

  [[nodiscard]] __device__ Rows rows(bf16* tensor, int64_t stride, int64_t column) const {
    return {tensor + batch * stride * p.op.seq + column, stride, number * kChunk, p.op.seq};
  }

  const Problem& p;
  int batch, key_head, head, number;
};

/// Blocks go through the value heads first, then the chunks if there are `numbers`, then the rows.
__device__ inline Chunk chunk_of_block(const Problem& p, int numbers) {
  const auto heads = static_cast<unsigned>(p.op.shape.value_heads);
  const unsigned head = blockIdx.x % heads;
  return {p, static_cast<int>(blockIdx.x / heads / numbers),
          static_cast<int>(head / (heads / static_cast<unsigned>(p.op.shape.key_heads))),
          static_cast<int>(head), static_cast<int>(blockIdx.x / heads % numbers)};
}

/// The sum of `value` over the lanes up to this one, or with a `direction` of −1 from it on.
__device__ inline float warp_scan(float value, int direction) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int source = lane_index() - direction * distance;
    const float other = __shfl_sync(kAllLanes, value, source);
    if (source >= 0 && source < kWarp) value += other;
  }
  return value;
}

/// By one warp, with two tokens for each lane.
__device__ inline void form_gates(const Chunk& chunk, ChunkGates& gates) {
  const DeltaOperands<bf16>& op = chunk.p.op;
  float totals[2];
  int firsts[2];
#pragma unroll
  for (int j = 0; j < 2; ++j) {
    const int i = 2 * lane_index() + j;
    const int64_t token = chunk.token(min(i, op.seq - 1 - chunk.number * kChunk));
    const DeltaGates own = op.gates_of(token, chunk.head);
    gates.beta[i] = chunk.has(i) ? own.beta : 0;
    totals[j] = chunk.has(i) ? own.g * kLog2E : 0;
    firsts[j] = op.start_of(token) - chunk.number * kChunk;
  }
  const float through = warp_scan(totals[0] + totals[1], 1);
  const float before = __shfl_up_sync(kAllLanes, through, 1);
  totals[0] += lane_index() > 0 ? before : 0;
  totals[1] = through;
  const float last_total = __shfl_sync(kAllLanes, through, kWarp - 1);
  const int last_first = __shfl_sync(kAllLanes, firsts[1], kWarp - 1);
#pragma unroll
  for (int j = 0; j < 2; ++j) {
    const int i = 2 * lane_index() + j;
    gates.total[i] = totals[j];
    gates.first[i] = firsts[j];
    gates.from_entry[i] = firsts[j] < 0 ? fast_exp2(totals[j]) : 0;
    gates.to_exit[i] = i >= last_first ? fast_exp2(last_total - totals[j]) : 0;
  }
}

/// d += left · tiles, where both are 128 deep.
template <class Mma, Inner Layout>
__device__ void add_over_halves(TileSum& d, const Slab (&left)[kHalves],
                                const SquareTile (&tiles)[kHalves]) {
#pragma unroll
  for (int half = 0; half < kHalves; ++half)
    Mma::template add<Layout>(d, left[half], tiles[half].address());
}

/// d += left · tiles, where both d and the tiles are 128 wide.
template <class Mma>
__device__ void add_to_halves(TileSum (&d)[kHalves], const Slab& left,
                              const SquareTile (&tiles)[kHalves]) {
#pragma unroll
  for (int half = 0; half < kHalves; ++half)
    Mma::template add<Inner::kDownColumns>(d[half], left, tiles[half].address());
}

/// A in fp32. With the padding, a warp's stores spread over the banks.
using Triangle = float[kChunk][kChunk + 8];

/// Takes the columns from `End` − 1 down to `First` out of a row of T, where T · (I + A) = I.
template <int First, int End>
__device__ void substitute(float (&row)[kChunk], const Triangle& a) {
#pragma unroll
  for (int m = End - 1; m >= First; --m) {
#pragma unroll
    for (int j = 0; j < End; j += 4) {
      if (j >= m) continue;
      const auto four = Pack<float, 4>::load(&a[m][j]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (j + i < m) row[j + i] = fmaf(-row[m], four[i], row[j + i]);
      }
    }
  }
}

/// By a thread for each row of T.
__device__ inline void invert(const Triangle& a, int index, bf16* to) {
  float row[kChunk];
#pragma unroll
  for (int j = 0; j < kChunk; ++j) row[j] = j == index ? 1 : 0;
  if (index >= kWarp) substitute<kWarp, kChunk>(row, a);
  substitute<1, kWarp>(row, a);
#pragma unroll
  for (int first = 0; first < kChunk; first += 8) {
    Floats<8> values;
#pragma unroll
    for (int j = 0; j < 8; ++j) values[j] = row[first + j];
    Bf16Pack::of(values).store(to + first);
  }
}

struct PreparingShared {
  union {
    SquareTile tiles[2][kHalves];  ///< The queries and the keys.
    Triangle a;
  };
  ChunkGates gates;
};

/// A block for each chunk of each value head. It leaves the gates, T and P.
template <class Mma>
__global__ void __launch_bounds__(kWarpgroup, 4) prepare_kernel(const __grid_constant__ Problem p) {
  auto& s = shared_layout<PreparingShared>();
  await_previous_kernel();
  const Chunk chunk = chunk_of_block(p, p.chunks);
  const int warp = warp_index();
  const int first_row = warp * kWarpRows;
  fetch_tiles<kHalves, kWarpgroup>(s.tiles[0][0].address(), chunk.queries(p.op.qkv));
  fetch_tiles<kHalves, kWarpgroup>(s.tiles[1][0].address(), chunk.keys(p.op.qkv));
  commit_fetches();
  if (warp == 0) form_gates(chunk, s.gates);
  await_fetches<Mma>();
  if (threadIdx.x < sizeof(ChunkGates) / 16)
    reinterpret_cast<uint4*>(p.gates + chunk.index())[threadIdx.x] =
        reinterpret_cast<const uint4*>(&s.gates)[threadIdx.x];

  TileSum products[2]{};
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    Slab left[kHalves]{Slab::load(s.tiles[which][0].address(first_row)),
                       Slab::load(s.tiles[which][1].address(first_row))};
    Mma::run([&] { add_over_halves<Mma, Inner::kAlongRows>(products[which], left, s.tiles[1]); },
             Idle(), products[which], left);
  }
#pragma unroll
  for (int e = 0; e < 2 * Slab::kPairs; ++e) {
    const int i = first_row + Slab::row_of(e / 2);
    const int j = Slab::col_of(e / 2) + e % 2;
    const float decay = j <= i ? s.gates.between(i, j) : 0;
    products[0][e] *= decay;
    products[1][e] *= decay * s.gates.beta[i];
  }
  write_rows(Slab::of(products[0]), chunk.scores().from(first_row));
  __syncthreads();
#pragma unroll
  for (int pair = 0; pair < Slab::kPairs; ++pair) {
    Pack<float, 2>{{products[1][2 * pair], products[1][2 * pair + 1]}}.store(
        &s.a[first_row + Slab::row_of(pair)][Slab::col_of(pair)]);
  }
  __syncthreads();
  // Blocks give this to different warps, so that a multiprocessor's four schedulers share it.
  const auto row = static_cast<int>((threadIdx.x + blockIdx.x % 7 * kWarp) % kWarpgroup);
  if (row < kChunk) invert(s.a, row, chunk.inverse()[row]);
}

/// What a pass along the chunks holds of one. `v` has the values, or on the way back dy.
struct Stage {
  SquareTile q[kHalves], k[kHalves], v[kHalves], inverse, scores;
  ChunkGates gates;

  template <bool WithQueries>
  __device__ void fetch(const Chunk& chunk, const Rows& values) {
    fetch_tiles<kHalves, kThreads>(k[0].address(), chunk.keys(chunk.p.op.qkv));
    fetch_tiles<kHalves, kThreads>(v[0].address(), values);
    fetch_tiles<1, kThreads>(inverse.address(), chunk.inverse());
    fetch_struct(gates, chunk.p.gates + chunk.index());
    if constexpr (WithQueries) {
      fetch_tiles<kHalves, kThreads>(q[0].address(), chunk.queries(chunk.p.op.qkv));
      fetch_tiles<1, kThreads>(scores.address(), chunk.scores());
    }
  }
};

template <class Mma>
struct Stages {
  static constexpr int kCount = Mma::kSharedTiles / 8;
  Stage at[kCount];
};

/// Rounds a warp's rows of Sᵀ or of its gradient, and stores them if there are `states`.
__device__ inline void round_state(const TileSum (&state)[kHalves], Slab (&rounded)[kHalves],
                                   const Chunk& chunk, int warp, bf16* states) {
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    rounded[half] = Slab::of(state[half]);
    if (states != nullptr)
      write_rows(rounded[half], chunk.state(states).from(warp * kWarpRows, half * kTileCols));
  }
}

__device__ inline void scale_state(TileSum (&state)[kHalves], float factor) {
#pragma unroll
  for (TileSum& half : state) {
#pragma unroll
    for (float& value : half) value *= factor;
  }
}

/// A block for each value head of each row. It fills y, or with `ForBackward` the states and U.
template <class Mma, bool ForBackward>
__global__ void __launch_bounds__(kThreads, 1) forward_kernel(const __grid_constant__ Problem p) {
  auto& stages = shared_layout<Stages<Mma>>();
  await_previous_kernel();
  Chunk chunk = chunk_of_block(p, 1);
  const int warp = warp_index();
  const auto fetch = [&](int number, int slot) {
    const Chunk next{p, chunk.batch, chunk.key_head, chunk.head, number};
    stages.at[slot].template fetch<!ForBackward>(next, next.values(p.op.qkv));
  };
  FetchRing<Mma, Stages<Mma>::kCount, decltype(fetch)> ring(p.chunks, fetch);
  TileSum state[kHalves]{};
  for (; chunk.number < p.chunks; ++chunk.number) {
    Slab entry[kHalves];
    round_state(state, entry, chunk, warp, ForBackward ? p.states : nullptr);
    const Stage& s = stages.at[ring.await()];
    TileSum stored{};
    TileSum y{};
    Mma::run(
        [&] {
          add_over_halves<Mma, Inner::kAlongRows>(stored, entry, s.k);
          if constexpr (!ForBackward) add_over_halves<Mma, Inner::kAlongRows>(y, entry, s.q);
        },
        ring, stored, y, entry);

    TileSum errors;
    Slab::load_transposed(s.v[warp / 4].address(), warp % 4).widen(errors);
    for_each_column(s.gates.from_entry, [&](int i, float a) {
      errors[i] -= a * stored[i];
      y[i] *= a;
    });
    for_each_column(s.gates.beta, [&](int i, float beta) { errors[i] *= beta; });
    Slab weighed = Slab::of(errors);
    TileSum u{};
    Mma::run([&] { Mma::template add<Inner::kAlongRows>(u, weighed, s.inverse.address()); },
             [&] { scale_state(state, s.gates.across()); }, u, weighed);

    Slab updates = Slab::of(u);
    for_each_column(s.gates.to_exit, [&](int i, float c) { u[i] *= c; });
    Slab lasting = Slab::of(u);
    Mma::run(
        [&] {
          add_to_halves<Mma>(state, lasting, s.k);
          if constexpr (!ForBackward)
            Mma::template add<Inner::kAlongRows>(y, updates, s.scores.address());
        },
        Idle(), state, y, lasting, updates);
    write_columns(ForBackward ? updates : Slab::of(y),
                  chunk.outputs(ForBackward ? p.updates : p.op.y).from(0, warp * kWarpRows));
  }
}

template <class TypedOp>
bool can_take(const TypedOp& op) {
  return op.qkv.dtype() == DType::kBF16 && op.shape.key_size == kSize &&
         op.shape.value_size == kSize && all_aligned(op.qkv);
}

template <class Mma>
Grid grid_along_rows(const Problem& p) {
  return {p.op.batch * p.op.shape.value_heads, kThreads, sizeof(Stages<Mma>), Start::kEarly};
}

template <class Mma, bool ForBackward>
void run_forward(const Launch& launch, const Problem& p) {
  launch(prepare_kernel<Mma>, {p.count(), kWarpgroup, sizeof(PreparingShared), Start::kEarly}, p);
  launch(forward_kernel<Mma, ForBackward>, grid_along_rows<Mma>(p), p);
}

template <class Mma>
bool forward(Launch& launch, const DeltaRule& op) {
  if (!can_take(op) || !all_aligned(op.y)) return false;
  run_forward<Mma, false>(launch, {launch, DeltaOperands<bf16>(op)});
  return true;
}

}  // namespace kiln::cuda::delta
