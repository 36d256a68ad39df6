// The delta rule a token at a time, for the dtypes and sizes that delta_chunks.cuh does not take.
#include "cuda/kernels/delta_chunks_backward.cuh"
#include "cuda/kernels/delta_state.cuh"

namespace kiln::cuda {
namespace {

/// The backward pass keeps the state before every so many tokens, and forms the others again.
constexpr int kStretch = 32;
constexpr int kWarps = kDeltaThreads / kWarp;
constexpr int64_t kStateFloats = int64_t{kDeltaSize} * kDeltaSize;

/// By the whole block, with a barrier before and after. A sequence's first token has a decay of 0.
template <class T>
__device__ void load_token(const DeltaOperands<T>& p, int64_t index, int64_t head,
                           DeltaToken& token) {
  const int64_t column = DeltaToken::own_column(p.shape, head);
  const float value =
      column >= 0 ? static_cast<float>(p.qkv[index * p.shape.qkv_width() + column]) : 0;
  __syncthreads();
  if (float* own = token.own_element()) *own = value;
  if (threadIdx.x == kDeltaThreads - 1) {
    const DeltaGates gates = p.gates_of(index, head);
    token.decay = p.start_of(index) == index % p.seq ? 0 : expf(gates.g);
    token.beta = gates.beta;
  }
  __syncthreads();
}

/// Where the thread's row of a head lies in y, or −1.
__device__ int64_t place_in_y(const DeltaShape& s, int64_t index, int64_t head) {
  return DeltaState::row() < s.value_size
             ? (index * s.value_heads + head) * s.value_size + DeltaState::row()
             : -1;
}

/// A block for each value head of each row.
template <class T>
__global__ void __launch_bounds__(kDeltaThreads, 1)
    forward_kernel(const __grid_constant__ DeltaOperands<T> p) {
  __shared__ DeltaToken token;
  const int64_t head = blockIdx.x % p.shape.value_heads;
  const int64_t first = blockIdx.x / p.shape.value_heads * p.seq;
  DeltaState state;
  for (int64_t index = first; index < first + p.seq; ++index) {
    load_token(p, index, head, token);
    token.update(state);
    const float y = state.dot(token.q);
    if (const int64_t at = place_in_y(p.shape, index, head); at >= 0 && threadIdx.x % 4 == 0)
      p.y[at] = y;
  }
}

// A thread reads back only the elements of a state that it has stored itself.
__device__ void store_state(const DeltaState& state, float* to) {
#pragma unroll
  for (int i = 0; i < DeltaState::kHeld; ++i) to[i * kDeltaThreads + threadIdx.x] = state.at[i];
}
__device__ DeltaState load_state(const float* from) {
  DeltaState state;
#pragma unroll
  for (int i = 0; i < DeltaState::kHeld; ++i) state.at[i] = from[i * kDeltaThreads + threadIdx.x];
  return state;
}

/// Sums over the eight rows of a warp.
__device__ float down_warp(float value) {
#pragma unroll
  for (int distance = 4; distance < kWarp; distance *= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

/// Takes `d` from the gradient of the state after a token to that of the `old` one before it.
template <class T>
__device__ void step_back(const DeltaOperands<T>& p, int64_t index, int64_t head,
                          const DeltaToken& token, const DeltaState& old, DeltaState& d,
                          float2& sums) {
  __shared__ float of_warp[kWarps][2 * kDeltaSize];
  const DeltaShape& s = p.shape;
  const int64_t in_y = place_in_y(s, index, head);
  const float dy = in_y >= 0 ? static_cast<float>(p.y[in_y]) : 0;
  d.add(1, dy, token.q);
  const float error = token.v.at[DeltaState::row()] - token.decay * old.dot(token.k);
  const float update = token.beta * error;
  const float dv = token.beta * d.dot(token.k);
  float dg = 0;
  DeltaState::for_each(token.k, [&](int i, float k) {
    const float decayed = token.decay * old.at[i];
    const float dq = down_warp(dy * (decayed + update * k));
    const float dk = down_warp(update * d.at[i] - dv * decayed);
    if (lane_index() < 4) {
      of_warp[threadIdx.x / kWarp][DeltaState::col(i)] = dq;
      of_warp[threadIdx.x / kWarp][kDeltaSize + DeltaState::col(i)] = dk;
    }
    d.at[i] = token.decay * (d.at[i] - dv * k);
    dg += d.at[i] * old.at[i];
  });
  dg = block_reduce<Add>(dg);
  const float db = block_reduce<Add>(dv * error / 4) * (1 - token.beta);
  T* dqkv = p.dqkv + index * s.qkv_width();
  if (in_y >= 0 && threadIdx.x % 4 == 0) dqkv[s.value_column(head) + DeltaState::row()] = dv;
  if (const int64_t column = DeltaToken::own_column(s, head);
      column >= 0 && threadIdx.x < 2 * kDeltaSize) {
    float sum = head % s.group() > 0 ? static_cast<float>(dqkv[column]) : 0;
    for (const auto& part : of_warp) sum += part[threadIdx.x];
    dqkv[column] = sum;
  }
  if (threadIdx.x == 0) p.store_gate_grads(index, head, p.gates_of(index, head), db, dg, sums);
}

/// A block for each key head of each row. It has room for so many `states` of its own in `scratch`.
template <class T>
__global__ void __launch_bounds__(kDeltaThreads, 1)
    backward_kernel(const __grid_constant__ DeltaOperands<T> p, float* scratch, int states) {
  __shared__ DeltaToken token;
  const int64_t batch = blockIdx.x / p.shape.key_heads;
  const int64_t first_head = blockIdx.x % p.shape.key_heads * p.shape.group();
  float* recent = scratch + int64_t{blockIdx.x} * states * kStateFloats;
  float* kept = recent + min(kStretch, p.seq) * kStateFloats;
  for (int64_t head = first_head; head < first_head + p.shape.group(); ++head) {
    // Runs the tokens from `first` to `end`, and stores the state before every so many of them.
    const auto run = [&](DeltaState state, int first, int end, int every, float* to) {
      for (int t = first; t < end; ++t) {
        if ((t - first) % every == 0) store_state(state, to + (t - first) / every * kStateFloats);
        load_token(p, batch * p.seq + t, head, token);
        token.update(state);
      }
    };
    run({}, 0, p.seq, kStretch, kept);
    DeltaState dstate;
    float2 sums{};
    for (int first = (p.seq - 1) / kStretch * kStretch; first >= 0; first -= kStretch) {
      const int end = min(first + kStretch, p.seq);
      run(load_state(kept + first / kStretch * kStateFloats), first, end, 1, recent);
      for (int t = end - 1; t >= first; --t) {
        load_token(p, batch * p.seq + t, head, token);
        step_back(p, batch * p.seq + t, head, token,
                  load_state(recent + (t - first) * kStateFloats), dstate, sums);
      }
    }
    if (threadIdx.x == 0) p.store_sums(batch, head, sums);
  }
}

bool forward(Launch& launch, const DeltaRule& op) {
  dispatch(op.qkv.dtype(), [&]<class T>(T) {
    launch(forward_kernel<T>, {op.qkv.shape()[0] * op.shape.value_heads, kDeltaThreads},
           DeltaOperands<T>(op));
  });
  return true;
}

bool backward(Launch& launch, const DeltaRuleBackward& op) {
  dispatch(op.qkv.dtype(), [&]<class T>(T) {
    const DeltaOperands<T> p(launch, op, op.qkv.shape()[0]);
    const int64_t blocks = p.batch * op.shape.key_heads;
    const int states = std::min(kStretch, p.seq) + (p.seq + kStretch - 1) / kStretch;
    launch(backward_kernel<T>, {blocks, kDeltaThreads}, p,
           launch.scratch<float>(blocks * states * kStateFloats), states);
    p.finish(launch);
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kGeneric,
      {variant("mma", delta::forward<WarpMma>, {"heads", "head_size", "sequence_starts"}),
       variant("mma", delta::backward<WarpMma>,
               {"heads", "head_size", "sequence_starts", "no da_log", "no ddt_bias", "accumulate"}),
       variant("recurrent", forward, {"heads", "head_size", "sequence_starts"}, Use::kLastResort),
       variant("recurrent", backward,
               {"heads", "head_size", "sequence_starts", "no da_log", "no ddt_bias", "accumulate"},
               Use::kLastResort)});
});

}  // namespace
}  // namespace kiln::cuda
