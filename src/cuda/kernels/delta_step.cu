#include "cuda/kernels/delta_state.cuh"
#include "cuda/kernels/swiglu.cuh"

namespace kiln::cuda {
namespace {

constexpr int kTaps = DeltaShape::kTaps;
constexpr int kWarps = kDeltaThreads / kWarp;
constexpr int kVectorWarps = kDeltaSize / kWarp;

template <class T>
struct Problem {
  const T* x;
  const float *conv_weight, *a_log, *dt_bias, *norm_weight;
  const int32_t *positions, *slots;
  float* states;
  T* y;
  DeltaShape shape;
  int rows;
  float epsilon;
};

/// Calls body(the pack of the state that starts at a thread's element i, where it lies in `slot`).
template <int W, class Body>
__device__ void for_stored_packs(const DeltaShape& s, float* slot, const Body& body) {
#pragma unroll
  for (int i = 0; i < DeltaState::kHeld; i += W) {
    if (DeltaState::row() < s.value_size && DeltaState::col(i) < s.key_size)
      body(i, slot + DeltaState::row() * s.key_size + DeltaState::col(i));
  }
}

/// One channel of the convolution, with its last three inputs.
class Channel {
 public:
  template <class T>
  __device__ Channel(const Problem<T>& p, int64_t head, float* slot, bool is_new)
      : column(DeltaToken::own_column(p.shape, head)),
        stride_(p.shape.head_channels()),
        stored_(slot + (p.shape.value_size + threadIdx.x / kDeltaSize) * p.shape.key_size +
                threadIdx.x % kDeltaSize) {
    if (column < 0) return;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      taps_[tap] = p.conv_weight[column * kTaps + tap];
      if (tap > 0 && !is_new) inputs_[tap] = stored_[(tap - 1) * stride_];
    }
  }

  __device__ float slide(float x) {
    float sum = 0;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      inputs_[tap] = tap + 1 < kTaps ? inputs_[tap + 1] : x;
      sum += taps_[tap] * inputs_[tap];
    }
    return sum;
  }

  __device__ void store() const {
#pragma unroll
    for (int tap = 1; tap < kTaps; ++tap) {
      if (column >= 0) stored_[(tap - 1) * stride_] = inputs_[tap];
    }
  }

  int64_t column;  ///< In x, or −1 for a thread with no channel.

 private:
  int64_t stride_;
  float* stored_;
  float taps_[kTaps]{}, inputs_[kTaps]{};
};

template <int Count>
__device__ float sum_of(const float* parts) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < Count; ++i) sum += parts[i];
  return sum;
}

__device__ void store_warp_sum(float term, float* of_warps) {
  const float sum = warp_reduce<Add>(term);
  if (lane_index() == 0) of_warps[threadIdx.x / kWarp] = sum;
}

/// A block for each value head of each row. That of a sequence's first row takes all of its rows.

template <class T, int W>
__global__ void __launch_bounds__(kDeltaThreads, 1)
    step_kernel(const __grid_constant__ Problem<T> p) {
  __shared__ DeltaToken token;
  __shared__ __align__(16) float input_squares[kWarps];
  __shared__ __align__(16) float output_squares[kWarps];
  release_next_kernel();
  const DeltaShape& s = p.shape;
  const int64_t head = blockIdx.x % s.value_heads;
  int64_t row = blockIdx.x / s.value_heads;
  if (follows_row_before(p.slots, p.positions, row)) return;
  float* slot = p.states + (p.slots[row] * s.value_heads + head) * s.state_floats();
  const bool is_new = p.positions[row] == 0;
  DeltaState state;
  for_stored_packs<W>(s, slot, [&](int first, const float* stored) {
    const auto pack = is_new ? Pack<float, W>{} : Pack<float, W>::load(stored);
#pragma unroll
    for (int i = 0; i < W; ++i) state.at[first + i] = pack[i];
  });
  Channel channel(p, head, slot, is_new);
  const int64_t value = min(int64_t{DeltaState::row()}, s.value_size - 1);
  const float norm_weight = p.norm_weight[value];
  const float a_log = p.a_log[head];
  const float dt_bias = p.dt_bias[head];
  const auto goes_on = [&] {
    return row + 1 < p.rows && follows_row_before(p.slots, p.positions, row + 1);
  };
  bool has_next = goes_on();
  await_previous_kernel();

  // The last threads have no channel, so they form the gates.
  const bool forms_gates = threadIdx.x >= 3 * kDeltaSize;
  struct Inputs {
    T own, a, z;
  };
  const auto inputs_of = [&](int64_t index) {
    const T* x = p.x + index * s.width();
    return Inputs{x[forms_gates ? s.b_column(head) : max(channel.column, int64_t{0})],
                  x[s.a_column(head)], x[s.z_column(head) + value]};
  };
  for (Inputs next = inputs_of(row);; ++row, has_next = goes_on()) {
    const Inputs in = next;
    if (has_next) next = inputs_of(row + 1);
    if (threadIdx.x == kDeltaThreads - 1) {
      const DeltaGates gates(in.own, in.a, a_log, dt_bias);
      token.decay = expf(gates.g);
      token.beta = gates.beta;
    } else if (!forms_gates) {
      const float activated = *token.own_element() = SwigluPoint<T>(channel.slide(in.own), 1).y();
      store_warp_sum(activated * activated, input_squares);
    }
    __syncthreads();
    // The queries and the keys are not normalised in place, but their factors join the products.
    const float q_factor =
        rsqrtf((sum_of<kVectorWarps>(input_squares) + kL2Epsilon) * static_cast<float>(s.key_size));
    const float k_factor = rsqrtf(sum_of<kVectorWarps>(input_squares + kVectorWarps) + kL2Epsilon);
    const float error = token.v.at[DeltaState::row()] - token.decay * k_factor * state.dot(token.k);
    state.add(token.decay, token.beta * error * k_factor, token.k);
    const float mixed = q_factor * state.dot(token.q);
    store_warp_sum(mixed * mixed / 4, output_squares);  // Four lanes hold each value.

    __syncthreads();
    const float rstd =
        rsqrtf(sum_of<kWarps>(output_squares) / static_cast<float>(s.value_size) + p.epsilon);
    if (threadIdx.x % 4 == 0 && value == DeltaState::row())
      p.y[(row * s.value_heads + head) * s.value_size + value] =
          SwigluPoint<T>(in.z, mixed * rstd * norm_weight).y();
    if (!has_next) break;
  }

  channel.store();
  for_stored_packs<W>(s, slot, [&](int first, float* stored) {
    Floats<W> values;
#pragma unroll
    for (int i = 0; i < W; ++i) values[i] = state.at[first + i];
    Pack<float, W>::of(values).store(stored);
  });
}

bool delta_step(Launch& launch, const DeltaStep& op) {
  const bool packed = op.shape.key_size % 4 == 0 && rows_are_packed(op.states);
  dispatch(op.x.dtype(), [&]<class T>(T) {
    auto* kernel = packed ? step_kernel<T, 4> : step_kernel<T, 1>;
    launch.prefer_shared_memory(kernel);
    launch(
        kernel, {op.x.rows() * op.shape.value_heads, kDeltaThreads, 0, Start::kEarly},
        {op.x.as<T>(), op.conv_weight.as<float>(), op.a_log.as<float>(), op.dt_bias.as<float>(),
         op.norm_weight.as<float>(), op.positions.as<int32_t>(), op.slots.as<int32_t>(),
         op.states.as<float>(), op.y.as<T>(), op.shape, static_cast<int>(op.x.rows()), op.epsilon});
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric,
                 {variant("in_registers", delta_step, {"heads", "head_size", "epsilon"})});
});

}  // namespace
}  // namespace kiln::cuda
