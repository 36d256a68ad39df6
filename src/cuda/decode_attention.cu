#include <bit>
#include <cmath>

#include "cuda/pack.cuh"
#include "cuda/reduce.cuh"

namespace kiln::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarp;
constexpr int kInFlight = 4;  // Keys that a thread loads before it uses any.

template <class T, int W>
__global__ void __launch_bounds__(1024) fill_kernel(T* cache, const T* qkv, int64_t qkv_tokens,
                                                    int64_t seq, int64_t capacity, int channels) {
  const int64_t token = blockIdx.x;
  const T* from = qkv + (token % qkv_tokens * 3 + 1) * channels;
  T* to = cache + (token / seq * capacity + token % seq) * 2 * channels;
  for (unsigned c = threadIdx.x * W; c < 2U * channels; c += blockDim.x * W)
    Pack<T, W>::load(from + c).store(to + c);
}

bool fill_packed(Launch& launch, const FillCache& op) {
  const int64_t seq = op.qkv.shape()[1];
  const Grid grid{op.cache.shape()[0] * seq, launch.block_size(256)};
  dispatch_width(op.qkv.dtype(), rows_are_packed(op.qkv, op.cache),
                 [&]<class T, int W>(T, Constant<W>) {
                   launch(fill_kernel<T, W>, grid, op.cache.as<T>(), op.qkv.as<T>(), op.qkv.rows(),
                          seq, op.cache.shape()[1], static_cast<int>(op.qkv.cols() / 3));
                 });
  return true;
}

template <class T>
struct Problem {
  explicit Problem(const DecodeAttention& op)
      : qkv(op.qkv.as<T>()),
        positions(op.positions.as<int32_t>()),
        cache(op.cache.as<T>()),
        y(op.y.as<T>()),
        channels(op.y.cols()),
        heads(static_cast<int>(op.heads)),
        size(static_cast<int>(channels / heads)),
        capacity(static_cast<int>(op.cache.shape()[1])),
        scale(1 / std::sqrt(static_cast<float>(size))) {}

  /// Narrows it to the calling block's head of its row.
  __device__ void enter_head() {
    const int64_t row = blockIdx.x / heads;
    qkv += row * 3 * channels + blockIdx.x % heads * size;
    cache += row * capacity * 2 * channels + blockIdx.x % heads * size;
    y += int64_t{blockIdx.x} * size;
    positions += row;
  }
  [[nodiscard]] __device__ T* key(int t) const { return cache + 2 * channels * t; }
  [[nodiscard]] __device__ T* value(int t) const { return key(t) + channels; }

  const T* qkv;
  const int32_t* positions;
  T *cache, *y;
  int64_t channels;
  int heads, size, capacity;
  float scale;
};

/// A softmax-weighted sum over some of the keys, relative to the largest of their scores.
template <int W>
struct Mixture {
  float largest = -1e30F;
  float weights = 0;
  Floats<W> values{};

  __device__ void rescale(float to) {
    const float factor = expf(largest - to);
    largest = to;
    weights *= factor;
    for (float& value : values.at) value *= factor;
  }

  /// With the other teams of the warp.
  __device__ void merge_in_warp(int lanes) {
    rescale(warp_reduce<Max>(largest));
    for (int distance = lanes; distance < kWarp; distance *= 2) {
      weights += __shfl_xor_sync(kAllLanes, weights, distance);
      for (float& value : values.at) value += __shfl_xor_sync(kAllLanes, value, distance);
    }
  }
};

/// One thread's pack of `kInFlight` keys and values. A team of `lanes` threads covers a head.
template <class T>
struct Keys {
  static constexpr int kW = kPackWidth<T>;
  using P = Pack<T, kW>;

  __device__ explicit Keys(int team_lanes)
      : lanes(team_lanes),
        teams(kThreads / lanes),
        first(static_cast<int>(threadIdx.x) / lanes),
        column(static_cast<int>(threadIdx.x) % lanes * kW) {}

  __device__ void load(const Problem<T>& p, int end) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const bool wanted = first + i * teams < end && column < p.size;
      keys[i] = wanted ? P::load(p.key(first + i * teams) + column) : P{};
      values[i] = wanted ? P::load(p.value(first + i * teams) + column) : P{};
    }
  }

  /// The newest key and value come from qkv, and go to the cache.
  __device__ void take_newest(const Problem<T>& p, int position) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * teams != position || column >= p.size) continue;
      keys[i] = P::load(p.qkv + p.channels + column);
      values[i] = P::load(p.qkv + 2 * p.channels + column);
      keys[i].store(p.key(position) + column);
      values[i].store(p.value(position) + column);
    }
  }

  __device__ void add_to(Mixture<kW>& mixture, const P& query, float scale, int position) const {
    Floats<kInFlight> scores{};
#pragma unroll
    for (int i = 0; i < kInFlight * kW; ++i) scores[i / kW] += query[i % kW] * keys[i / kW][i % kW];
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
      for (float& score : scores.at) score += __shfl_xor_sync(kAllLanes, score, distance);
    }
    float largest = mixture.largest;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      scores[i] = first + i * teams <= position ? scale * scores[i] : -INFINITY;
      largest = fmaxf(largest, scores[i]);
    }
    mixture.rescale(largest);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float weight = expf(scores[i] - largest);
      mixture.weights += weight;
#pragma unroll
      for (int j = 0; j < kW; ++j) mixture.values[j] += weight * values[i][j];
    }
  }

  int lanes, teams, first, column;
  P keys[kInFlight], values[kInFlight];
};

/// A block for each head of each row. The first keys wait in registers for the query.
template <class T>
__global__ void __launch_bounds__(kThreads, 2) in_registers_kernel(Problem<T> p, int lanes) {
  using P = Keys<T>::P;
  constexpr int kW = Keys<T>::kW;
  release_next_kernel();
  p.enter_head();
  const int position = __ldcg(p.positions);
  Keys<T> keys(lanes);
  const int at_once = kInFlight * keys.teams;
  keys.load(p, position);
  // The weights have pushed the rest out of L2 since the last token.
  for (int i = 2 * at_once + static_cast<int>(threadIdx.x); i < 2 * position; i += kThreads) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(p.cache + i * p.channels));
  }
  await_previous_kernel();

  const P query = keys.column < p.size ? P::load(p.qkv + keys.column) : P{};
  Mixture<kW> mixture;
  for (int end = at_once;; end += at_once) {
    keys.take_newest(p, position);
    keys.add_to(mixture, query, p.scale, position);
    if (end > position) break;
    keys.first += at_once;
    keys.load(p, position);
  }
  mixture.merge_in_warp(lanes);
  auto* of_warp = shared_memory<Mixture<kW>>();  // (warps, lanes)
  if (const auto lane = static_cast<int>(threadIdx.x % kWarp); lane < lanes)
    of_warp[threadIdx.x / kWarp * lanes + lane] = mixture;
  __syncthreads();
  const auto c = static_cast<int>(threadIdx.x);
  if (c >= p.size) return;
  float largest = mixture.largest;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) largest = fmaxf(largest, of_warp[warp * lanes].largest);
  float weights = 0;
  float sum = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    const Mixture<kW>& part = of_warp[warp * lanes + c / kW];
    const float factor = expf(part.largest - largest);
    weights += factor * part.weights;
    sum += factor * part.values[c % kW];
  }
  p.y[c] = sum / weights;
}

bool in_registers(Launch& launch, const DecodeAttention& op) {
  const int64_t bytes = op.y.cols() / op.heads * size_of(op.y.dtype());
  if (bytes % 16 != 0 || bytes / 16 > kWarp || !all_aligned(op.qkv, op.cache)) return false;
  const auto lanes = static_cast<int>(std::bit_ceil(static_cast<unsigned>(bytes / 16)));
  dispatch(op.y.dtype(), [&]<class T>(T) {
    const int64_t shared_bytes = kWarps * lanes * int64_t{sizeof(Mixture<kPackWidth<T>>)};
    launch.prefer_shared_memory(in_registers_kernel<T>);
    launch(in_registers_kernel<T>, {op.y.rows() * op.heads, kThreads, shared_bytes, Start::kEarly},
           Problem<T>(op), lanes);
  });
  return true;
}

/// A thread for each key, and then for each column. Any size works.
template <class T>
__global__ void __launch_bounds__(kThreads) simple_kernel(Problem<T> p, float* scores) {
  p.enter_head();
  scores += int64_t{blockIdx.x} * p.capacity;
  const int position = *p.positions;
  const auto own = static_cast<int>(threadIdx.x);
  for (int c = own; c < p.size; c += kThreads) {
    p.key(position)[c] = p.qkv[p.channels + c];
    p.value(position)[c] = p.qkv[2 * p.channels + c];
  }
  __syncthreads();
  float largest = Max::kNeutral;
  for (int t = own; t <= position; t += kThreads) {
    float dot = 0;
    for (int c = 0; c < p.size; ++c)
      dot += static_cast<float>(p.qkv[c]) * static_cast<float>(p.key(t)[c]);
    largest = fmaxf(largest, scores[t] = p.scale * dot);
  }
  largest = block_reduce<Max>(largest);
  float weights = 0;
  for (int t = own; t <= position; t += kThreads) weights += scores[t] = expf(scores[t] - largest);
  weights = block_reduce<Add>(weights);
  for (int c = own; c < p.size; c += kThreads) {
    float sum = 0;
    for (int t = 0; t <= position; ++t) sum += scores[t] * static_cast<float>(p.value(t)[c]);
    p.y[c] = sum / weights;
  }
}

bool simple(Launch& launch, const DecodeAttention& op) {
  const int64_t blocks = op.y.rows() * op.heads;
  auto* scores = launch.scratch<float>(blocks * op.cache.shape()[1]);
  dispatch(op.y.dtype(), [&]<class T>(T) {
    launch(simple_kernel<T>, {blocks, kThreads}, Problem<T>(op), scores);
  });
  return true;
}

}  // namespace

Variants decode_attention_variants() {
  return {variant("packed", fill_packed), variant("in_registers", in_registers),
          variant("simple", simple)};
}

}  // namespace kiln::cuda
