#pragma once

// One head's attention for one new token, by one block.

#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/reduce.cuh"

namespace kiln::cuda {

inline constexpr int kAttendingThreads = 512;
inline constexpr int kAttendingWarps = kAttendingThreads / kWarp;
inline constexpr int kKeysInFlight = 4;  // Keys that a thread loads before it uses any.

/// A cache with no pages has token t in slot t.
struct SlotsInOrder {
  __device__ int operator()(int t) const { return t; }
};

/// A head's part of one row's cache, which holds `position` tokens so far. A token's value lies
/// `channels` after its key.
template <class T, class Slots = SlotsInOrder>
struct CachedHead {
  [[nodiscard]] __device__ T* key(int t) const {
    return cache + int64_t{slot_of(t)} * (2 * channels);
  }
  [[nodiscard]] __device__ float scale() const { return rsqrtf(static_cast<float>(size)); }

  T* cache;
  int channels, size, position;
  Slots slot_of{};
};

/// The weights have pushed the cache out of L2 since the last token. `Head` is a CachedHead.
template <class Head>
__device__ void bring_head_to_l2(const Head& head) {
#pragma unroll 1
  for (auto i = static_cast<int>(threadIdx.x); i < 2 * head.position; i += kAttendingThreads)
    bring_to_l2(head.key(i / 2) + i % 2 * head.channels);
}

/// The head's part of the new token's qkv.
template <class T>
struct Newest {
  const T *query, *key, *value;
};

/// A softmax-weighted sum over some of the keys, relative to the largest of their scores, which are
/// in powers of 2.
template <int W>
struct Mixture {
  float largest = -1e30F;
  float weights = 0;
  Floats<W> values{};

  __device__ void rescale(float to) {
    const float factor = fast_exp2(largest - to);
    largest = to;
    weights *= factor;
    for (float& value : values.at) value *= factor;
  }

  /// With the other groups of the warp.
  __device__ void merge_in_warp(int lanes) {
    rescale(warp_reduce<Max>(largest));
    for (int distance = lanes; distance < kWarp; distance *= 2) {
      weights += __shfl_xor_sync(kAllLanes, weights, distance);
      for (float& value : values.at) value += __shfl_xor_sync(kAllLanes, value, distance);
    }
  }
};

/// One thread's pack of `kKeysInFlight` keys and values. A group of `lanes` threads covers a head.
template <class T>
struct Keys {
  static constexpr int kW = kPackWidth<T>;
  using P = Pack<T, kW>;

  __device__ explicit Keys(int group_lanes)
      : lanes(group_lanes),
        groups(kAttendingThreads / lanes),
        first(static_cast<int>(threadIdx.x) / lanes),
        column(static_cast<int>(threadIdx.x) % lanes * kW) {}

  template <class Head>
  __device__ void load(const Head& p) {
#pragma unroll
    for (int i = 0; i < kKeysInFlight; ++i) {
      const bool wanted = first + i * groups < p.position && column < p.size;
      const T* key = p.key(min(first + i * groups, p.position)) + column;
      keys[i] = wanted ? P::load(key) : P{};
      values[i] = wanted ? P::load(key + p.channels) : P{};
    }
  }

  /// The newest key and value also go to the cache.
  template <class Head>
  __device__ void take_newest(const Head& p, const Newest<T>& newest) {
    const int place = p.position - first;
    if (place < 0 || place >= kKeysInFlight * groups || place % groups != 0 || column >= p.size)
      return;
    const P key = P::load(newest.key + column);
    const P value = P::load(newest.value + column);
    key.store(p.key(p.position) + column);
    value.store(p.key(p.position) + p.channels + column);
#pragma unroll
    for (int i = 0; i < kKeysInFlight; ++i) {
      if (i * groups != place) continue;
      keys[i] = key;
      values[i] = value;
    }
  }

  __device__ void add_to(Mixture<kW>& mixture, const P& query, float scale, int position) const {
    Floats<kKeysInFlight> scores{};
#pragma unroll
    for (int i = 0; i < kKeysInFlight * kW; ++i)
      scores[i / kW] += query[i % kW] * keys[i / kW][i % kW];
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
      for (float& score : scores.at) score += __shfl_xor_sync(kAllLanes, score, distance);
    }
    float largest = mixture.largest;
#pragma unroll
    for (int i = 0; i < kKeysInFlight; ++i) {
      scores[i] = first + i * groups <= position ? scale * scores[i] : -INFINITY;
      largest = fmaxf(largest, scores[i]);
    }
    mixture.rescale(largest);
#pragma unroll
    for (int i = 0; i < kKeysInFlight; ++i) {
      const float weight = fast_exp2(scores[i] - largest);
      mixture.weights += weight;
#pragma unroll
      for (int j = 0; j < kW; ++j) mixture.values[j] += weight * values[i][j];
    }
  }

  int lanes, groups, first, column;
  P keys[kKeysInFlight], values[kKeysInFlight];
};

/// Adds the new token to the cache, and gives thread c column c of the head's output. The first
/// keys are loaded before `await_newest()` returns a Newest. `of_warp` is shared memory for (warps,
/// lanes).
template <class T, class Head, class Await>
__device__ float attend(const Head& head, int lanes, Mixture<kPackWidth<T>>* of_warp,
                        const Await& await_newest) {
  using P = Keys<T>::P;
  constexpr int kW = Keys<T>::kW;
  Keys<T> keys(lanes);
  const int at_once = kKeysInFlight * keys.groups;
  keys.load(head);
  const Newest<T> newest = await_newest();

  const P query = keys.column < head.size ? P::load(newest.query + keys.column) : P{};
  Mixture<kW> mixture;
  for (int end = at_once;; end += at_once) {
    keys.take_newest(head, newest);
    keys.add_to(mixture, query, kLog2E * head.scale(), head.position);
    if (end > head.position) break;
    keys.first += at_once;
    keys.load(head);
  }
  mixture.merge_in_warp(lanes);
  if (const auto lane = static_cast<int>(threadIdx.x % kWarp); lane < lanes)
    of_warp[threadIdx.x / kWarp * lanes + lane] = mixture;
  named_barrier(1, kAttendingThreads);
  const auto c = static_cast<int>(threadIdx.x);
  if (c >= head.size) return 0;
  float largest = mixture.largest;
#pragma unroll
  for (int warp = 0; warp < kAttendingWarps; ++warp)
    largest = fmaxf(largest, of_warp[warp * lanes].largest);
  float weights = 0;
  float sum = 0;
#pragma unroll
  for (int warp = 0; warp < kAttendingWarps; ++warp) {
    const Mixture<kW>& part = of_warp[warp * lanes + c / kW];
    const float factor = fast_exp2(part.largest - largest);
    weights += factor * part.weights;
    sum += factor * part.values[c % kW];
  }
  return __fdividef(sum, weights);
}

}  // namespace kiln::cuda
