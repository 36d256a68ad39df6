#pragma once

#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/reduce.cuh"
#include "ops/routing.h"

namespace kiln::cuda {

/// A RoutingRule on the device.
template <class T>
struct RouterView {
  RouterView(const RoutingRule& rule, int64_t expert_count, int64_t pick_count)
      : bias(rule.bias.as<T>()),
        scales(rule.scales.as<float>()),
        factor(rule.factor),
        renormalise(rule.renormalise),
        experts(static_cast<int>(expert_count)),
        picks(static_cast<int>(pick_count)) {}

  [[nodiscard]] __device__ float scale_of(int expert) const {
    return scales != nullptr ? scales[expert] : 1;
  }

  const T* bias;
  const float* scales;
  float factor;
  bool renormalise;
  int experts, picks;
};

/// Lane j has a token's j-th pick. The lanes beyond its picks have the expert −1 and the gate 0.
struct Pick {
  int expert;
  float gate;
};

/// By one warp. Finds the expert with the largest key, gives it with its `z`, and clears that key.
template <int Slots>
__device__ Pick take_best(uint32_t (&keys)[Slots], const float (&z)[Slots]) {
  const int lane = lane_index();
  int slot = 0;
  uint32_t key = keys[0];
  float weight = z[0];
#pragma unroll
  for (int s = 1; s < Slots; ++s) {
    if (keys[s] <= key) continue;
    slot = s;
    key = keys[s];
    weight = z[s];
  }
  const bool is_best = key == __reduce_max_sync(kAllLanes, key);
  const int expert = __reduce_min_sync(kAllLanes, is_best ? slot * kWarp + lane : INT32_MAX);
  weight = __shfl_sync(kAllLanes, weight, expert % kWarp);
#pragma unroll
  for (int s = 0; s < Slots; ++s) keys[s] = s * kWarp + lane == expert ? 0 : keys[s];
  return {expert, weight};
}

/// By one warp, each of whose lanes takes up to `Slots` experts. `probabilities` may be null.
template <int Slots, class T>
__device__ Pick pick_among(const RouterView<T>& r, const float* logits, float* probabilities) {
  const int lane = lane_index();
  float z[Slots];
  uint32_t keys[Slots];
#pragma unroll
  for (int s = 0; s < Slots; ++s)
    z[s] = s * kWarp + lane < r.experts ? __ldcg(logits + s * kWarp + lane) : -INFINITY;
  float largest = Max::kNeutral;
#pragma unroll
  for (int s = 0; s < Slots; ++s) {
    const int e = s * kWarp + lane;
    if (e < r.experts && r.bias != nullptr) z[s] += static_cast<float>(r.bias[e]);
    z[s] *= r.factor;
    keys[s] = e < r.experts ? routing_key(z[s]) : 0;
    largest = fmaxf(largest, z[s]);
  }
  largest = warp_reduce<Max>(largest);
  float sum = 0;
#pragma unroll
  for (float& value : z) sum += value = expf(value - largest);
  sum = warp_reduce<Add>(sum);
  Pick own{-1, 0};
  for (int j = 0; j < r.picks; ++j) {
    if (const Pick best = take_best(keys, z); lane == j) own = best;
  }
#pragma unroll
  for (int s = 0; s < Slots; ++s) {
    if (probabilities != nullptr && s * kWarp + lane < r.experts)
      probabilities[s * kWarp + lane] = z[s] / sum;
  }
  if (r.renormalise) sum = warp_reduce<Add>(own.gate);
  if (own.expert >= 0) own.gate = own.gate / sum * r.scale_of(own.expert);
  return own;
}

template <class T>
__device__ Pick pick_experts(const RouterView<T>& r, const float* logits,
                             float* probabilities = nullptr) {
  return r.experts <= 4 * kWarp ? pick_among<4>(r, logits, probabilities)
                                : pick_among<kMostExperts / kWarp>(r, logits, probabilities);
}

}  // namespace kiln::cuda
