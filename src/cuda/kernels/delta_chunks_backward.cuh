// The backward pass of delta_chunks.cuh, in its terms, with dS' the gradient of the exit's state.
// After the forward pass has run again, one kernel goes back along each row:
//
//   dU = Pᵀ·dY + c·K·dS'      dV = β · Tᵀ·dU      dS = a_63 · dS' + Qᵀ · a·dY − Kᵀ · a·dV
//
// Another takes all chunks at once. With W = D ∘ dY·Uᵀ, and M = −D ∘ dV·Uᵀ below the diagonal:
//
//   dQ = a·dY·Sᵀ + W·K        dK = (M·K − a·dV·Sᵀ) + (Wᵀ·Q + Mᵀ·K + c·U·dS'ᵀ)
//
// e^G_i scales the query and the key where token i reads, which is dK's first bracket, and e^−G_i
// scales the key where it writes, which is the second. So dG_i = q·dq + k·(first − second), and the
// last token also gets what decays up to the exit. dg is the sum of dG from its token on.
#pragma once

#include "cuda/kernels/delta_chunks.cuh"

namespace kiln::cuda::delta {

/// A block for each value head of each row. It fills dV and the states' gradients.
template <class Mma>
__global__ void __launch_bounds__(kThreads, 1) backward_kernel(const __grid_constant__ Problem p) {
  auto& stages = shared_layout<Stages<Mma>>();
  await_previous_kernel();
  Chunk chunk = chunk_of_block(p, 1);
  const int warp = warp_index();
  const auto fetch = [&](int index, int slot) {
    const Chunk next{p, chunk.batch, chunk.key_head, chunk.head, p.chunks - 1 - index};
    stages.at[slot].template fetch<true>(next, next.outputs(p.op.y));
  };
  FetchRing<Mma, Stages<Mma>::kCount, decltype(fetch)> ring(p.chunks, fetch);
  TileSum dstate[kHalves]{};
  for (chunk.number = p.chunks - 1; chunk.number >= 0; --chunk.number) {
    Slab exit[kHalves];
    round_state(dstate, exit, chunk, warp, p.dstates);
    const Stage& s = stages.at[ring.await()];
    Slab dy = Slab::load_transposed(s.v[warp / 4].address(), warp % 4);
    TileSum later{};
    TileSum du{};
    Mma::run(
        [&] {
          add_over_halves<Mma, Inner::kAlongRows>(later, exit, s.k);
          Mma::template add<Inner::kDownColumns>(du, dy, s.scores.address());
        },
        ring, later, du, exit, dy);

    for_each_column(s.gates.to_exit, [&](int i, float c) { du[i] += c * later[i]; });
    Slab dupdates = Slab::of(du);
    TileSum dv{};
    Mma::run([&] { Mma::template add<Inner::kDownColumns>(dv, dupdates, s.inverse.address()); },
             [&] { scale_state(dstate, s.gates.across()); }, dv, dupdates);

    for_each_column(s.gates.beta, [&](int i, float beta) { dv[i] *= beta; });
    const Slab dvalues = Slab::of(dv);
    TileSum read;
    dy.widen(read);
    for_each_column(s.gates.from_entry, [&](int i, float a) {
      read[i] *= a;
      dv[i] *= -a;
    });
    Slab by_queries = Slab::of(read);
    Slab by_keys = Slab::of(dv);
    Mma::run(
        [&] {
          add_to_halves<Mma>(dstate, by_queries, s.q);
          add_to_halves<Mma>(dstate, by_keys, s.k);
        },
        [&] { write_columns(dvalues, chunk.values(p.op.dqkv).from(0, warp * kWarpRows)); }, dstate,
        by_queries, by_keys);
  }
}

/// Twelve tiles are all that small cards have, so a block's inputs come in three rounds.
struct GradientShared {
  SquareTile first[2][kHalves];   ///< dY and dV, and then the rows of dS'ᵀ.
  SquareTile second[2][kHalves];  ///< The rows of Sᵀ, and then Q and K.
  SquareTile u[kHalves];
  SquareTile weights[2];  ///< W and M.
  ChunkGates gates;
  // Each warpgroup's part of these is summed over its half of the channels.
  float dtotal[kHalves][kChunk];   ///< dG
  float to_exit[kHalves][kChunk];  ///< Each key's share of what dG gets at the exit.
  float dv_u[kChunk];
  float state_products[kThreads / kWarp];  ///< Each warp's part of ⟨S, dS'⟩.
};

/// One value head's share of a chunk's dQ and dK, with a warpgroup for each half of their channels.
template <class Mma>
class ChunkGradients {
 public:
  __device__ ChunkGradients(const Chunk& chunk, int warp)
      : chunk_(chunk),
        s_(shared_layout<GradientShared>()),
        warp_(warp),
        half_(warp / 4),
        row_(warp % 4 * kWarpRows) {}

  /// With `add`, it adds to what other value heads have left in dQ and dK.
  __device__ void run(bool add) {
    const Problem& p = chunk_.p;
    fetch_tiles<kHalves, kThreads>(s_.first[0][0].address(), chunk_.outputs(p.op.y));
    fetch_tiles<kHalves, kThreads>(s_.first[1][0].address(), chunk_.values(p.op.dqkv));
    fetch_tiles<kHalves, kThreads>(s_.u[0].address(), chunk_.outputs(p.updates));
    fetch_state(s_.second, p.states);
    fetch_struct(s_.gates, p.gates + chunk_.index());
    commit_fetches();
    bring_to_l2(chunk_.state(p.dstates)[0] + threadIdx.x * kTileCols);
    bring_to_l2((threadIdx.x < kWarpgroup
                     ? chunk_.queries(p.op.qkv)
                     : chunk_.keys(p.op.qkv))[static_cast<int>(threadIdx.x / 2 % kChunk)] +
                threadIdx.x % 2 * kTileCols);
    await_fetches<Mma>();
    form_weights();
    const Slab dq = through_state(s_.first[0], s_.second, s_.gates.from_entry, 1);
    const Slab dk = through_state(s_.first[1], s_.second, s_.gates.from_entry, -1);
    __syncthreads();

    fetch_state(s_.first, p.dstates);
    commit_fetches();
    await_fetches<Mma>();
    multiply_states();
    __syncthreads();

    fetch_tiles<kHalves, kThreads>(s_.second[0][0].address(), chunk_.queries(p.op.qkv));
    fetch_tiles<kHalves, kThreads>(s_.second[1][0].address(), chunk_.keys(p.op.qkv));
    commit_fetches();
    const Slab dk_to_exit = through_state(s_.u, s_.first, s_.gates.to_exit, 1);
    await_fetches<Mma>();
    finish_queries_and_keys(dq, dk, dk_to_exit, add);
    __syncthreads();
    if (warp_ == 0) finish_gates();
  }

 private:
  using Square = SquareTile[2][kHalves];

  __device__ void fetch_state(Square& to, bf16* states) const {
#pragma unroll
    for (int half = 0; half < kHalves; ++half)
      fetch_tiles<kHalves, kThreads>(to[half][0].address(),
                                     chunk_.state(states).from(half * kTileCols));
  }

  /// One warpgroup forms W, and the other M. The diagonal of dV · Uᵀ also gives β's gradient.
  __device__ void form_weights() const {
    TileSum x{};
    Slab left[kHalves]{Slab::load(s_.first[half_][0].address(row_)),
                       Slab::load(s_.first[half_][1].address(row_))};
    Mma::run([&] { add_over_halves<Mma, Inner::kAlongRows>(x, left, s_.u); }, Idle(), x, left);
    for_each_result(x, [&](float& value, int row, int j) {
      const int i = row_ + row;
      if (half_ == 1 && i == j) s_.dv_u[i] = value;
      value *= j + half_ <= i ? s_.gates.between(i, j) : 0;
    });
    put_rows(Slab::of(x, half_ == 0 ? 1 : -1), s_.weights[half_], row_);
  }

  /// The warpgroup's channels of sign · by_row · rows · state.
  __device__ Slab through_state(const SquareTile (&rows)[kHalves], const Square& state,
                                const float (&by_row)[kChunk], float sign) const {
    TileSum x{};
#pragma unroll
    for (int i = 0; i < kHalves; ++i) {
      Slab left = Slab::load(rows[i].address(row_));
      Mma::run([&] { Mma::template add<Inner::kDownColumns>(x, left, state[i][half_].address()); },
               Idle(), x, left);
    }
    for_each_result(x, [&](float& value, int row, int) { value *= sign * by_row[row_ + row]; });
    Slab rounded = Slab::of(x);
    // Left to itself, the compiler rounds only at the use, and holds twice as many registers till
    // then.
#pragma unroll
    for (uint32_t& pair : rounded.pairs) asm volatile("" : "+r"(pair));
    return rounded;
  }

  __device__ void multiply_states() const {
    float sum = 0;
#pragma unroll 2
    for (unsigned i = threadIdx.x; i < sizeof(Square) / 16; i += kThreads) {
      const Bf16Pack a = reinterpret_cast<const Bf16Pack*>(s_.first)[i];
      const Bf16Pack b = reinterpret_cast<const Bf16Pack*>(s_.second)[i];
#pragma unroll
      for (int j = 0; j < 8; ++j) sum += a[j] * b[j];
    }
    sum = warp_reduce<Add>(sum);
    if (lane_index() == 0) s_.state_products[warp_] = sum;
  }

  /// d += left · the warpgroup's channels of Q (0) or of K (1).
  __device__ void add_product(TileSum& d, Slab left, int which) const {
    Mma::run(
        [&] { Mma::template add<Inner::kDownColumns>(d, left, s_.second[which][half_].address()); },
        Idle(), d, left);
  }

  /// The dot products of the lane's two rows of d with those of Q (0) or of K (1).
  __device__ float2 dots(const TileSum& d, int which) const {
    const Slab own = Slab::load(s_.second[which][half_].address(row_));
    float sums[2]{};
#pragma unroll
    for (int i = 0; i < Slab::kPairs; ++i)
      sums[i % 2] += d[2 * i] * low_of(own.pairs[i]) + d[2 * i + 1] * high_of(own.pairs[i]);
    return {warp_reduce<Add, 4>(sums[0]), warp_reduce<Add, 4>(sums[1])};
  }

  __device__ void finish_queries_and_keys(const Slab& dq, const Slab& dk, const Slab& dk_to_exit,
                                          bool add) const {
    bf16* dqkv = chunk_.p.op.dqkv;
    TileSum d;
    dq.widen(d);
    add_product(d, Slab::load(s_.weights[0].address(row_)), 1);
    const float2 as_query = dots(d, 0);
    write_rows(Slab::of(d), chunk_.queries(dqkv).from(row_, half_ * kTileCols), add);

    dk.widen(d);
    add_product(d, Slab::load(s_.weights[1].address(row_)), 1);
    const float2 as_reader = dots(d, 1);
    TileSum written;
    dk_to_exit.widen(written);
    const float2 to_exit = dots(written, 1);
#pragma unroll
    for (int i = 0; i < 2 * Slab::kPairs; ++i) d[i] += written[i];
#pragma unroll
    for (int which = 0; which < 2; ++which)
      add_product(d, Slab::load_transposed(s_.weights[which].address(), warp_ % 4), which);
    const float2 in_all = dots(d, 1);
    write_rows(Slab::of(d), chunk_.keys(dqkv).from(row_, half_ * kTileCols), add);

    if (lane_index() % 4 != 0) return;
    const int i = row_ + Slab::row_of(0);
    s_.dtotal[half_][i] = as_query.x + 2 * as_reader.x - in_all.x;
    s_.dtotal[half_][i + 8] = as_query.y + 2 * as_reader.y - in_all.y;
    s_.to_exit[half_][i] = to_exit.x;
    s_.to_exit[half_][i + 8] = to_exit.y;
  }

  /// By one warp, with two tokens for each lane.
  __device__ void finish_gates() const {
    const DeltaOperands<bf16>& op = chunk_.p.op;
    const int first = 2 * lane_index();
    const auto of_token = [](const float (&parts)[kHalves][kChunk], int i) {
      return parts[0][i] + parts[1][i];
    };
    const float of_states =
        lane_index() < kThreads / kWarp ? s_.gates.across() * s_.state_products[lane_index()] : 0;
    const float at_exit =
        warp_reduce<Add>(of_token(s_.to_exit, first) + of_token(s_.to_exit, first + 1) + of_states);
    float dg = at_exit + warp_scan(of_token(s_.dtotal, first) + of_token(s_.dtotal, first + 1), -1);
    float2 sums{};
#pragma unroll
    for (int i = first; i < first + 2; ++i) {
      if (!chunk_.has(i)) break;
      const DeltaGates gates = op.gates_of(chunk_.token(i), chunk_.head);
      const float db = gates.beta > 1e-30F ? s_.dv_u[i] * (1 - gates.beta) / gates.beta : 0;
      op.store_gate_grads(chunk_.token(i), chunk_.head, gates, db, dg, sums);
      dg -= of_token(s_.dtotal, i);
    }
    sums = {warp_reduce<Add>(sums.x), warp_reduce<Add>(sums.y)};
    if (lane_index() == 0)
      op.store_sums(int64_t{chunk_.batch} * chunk_.p.chunks + chunk_.number, chunk_.head, sums);
  }

  const Chunk& chunk_;
  GradientShared& s_;
  int warp_, half_;
  int row_;  ///< The warp's first token in the chunk.
};

/// A block for each chunk of each key head, for one `member` of its value heads. The earliest
/// chunks come first, since the kernel before has left them in L2.
template <class Mma>
__global__ void __launch_bounds__(kThreads, 2)
    gradients_kernel(const __grid_constant__ Problem p, int member) {
  await_previous_kernel();
  const auto key_heads = static_cast<unsigned>(p.op.shape.key_heads);
  const auto group = static_cast<int>(static_cast<unsigned>(p.op.shape.value_heads) / key_heads);
  const auto key_head = static_cast<int>(blockIdx.x % key_heads);
  const auto batch = static_cast<int>(blockIdx.x / key_heads % p.op.batch);
  const auto number = static_cast<int>(blockIdx.x / key_heads / p.op.batch);
  const Chunk chunk{p, batch, key_head, key_head * group + member, number};
  ChunkGradients<Mma>(chunk, warp_index()).run(member > 0);
}

template <class Mma>
bool backward(Launch& launch, const DeltaRuleBackward& op) {
  if (!can_take(op) || !all_aligned(op.dy, op.dqkv)) return false;
  const int64_t chunks = op.qkv.shape()[0] * ceil_div(op.qkv.shape()[1], kChunk);
  Problem p(launch, {launch, op, chunks});
  p.updates = launch.scratch<bf16>(op.dy.size());
  p.states = launch.scratch<bf16>(p.count() * kSize * kSize);
  p.dstates = launch.scratch<bf16>(p.count() * kSize * kSize);
  run_forward<Mma, true>(launch, p);
  launch(backward_kernel<Mma>, grid_along_rows<Mma>(p), p);
  launch.prefer_shared_memory(gradients_kernel<Mma>);
  for (int member = 0; member < op.shape.group(); ++member)
    launch(gradients_kernel<Mma>,
           {chunks * op.shape.key_heads, kThreads, sizeof(GradientShared), Start::kEarly}, p,
           member);
  p.op.finish(launch);
  return true;
}

}  // namespace kiln::cuda::delta
