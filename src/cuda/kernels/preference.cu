#include "cuda/kernels/reduce.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/preference.h"

namespace kiln::cuda {
namespace {

constexpr int kPairThreads = 256;

struct PairProblem {
  const float *losses, *base_weights, *sides, *references, *shares;
  const int32_t* starts;
  float* weights;
  int64_t size;
  int seq;
  PreferenceLoss loss;
};

__device__ double warp_sum(double value) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

/// A warp for each token, of which only those at the start of a pair go on.
__global__ void __launch_bounds__(kPairThreads) preference_weights_kernel(PairProblem p) {
  const int64_t first = thread_index() / kWarp;
  const auto place = static_cast<int>(first % p.seq);
  if (first >= p.size || p.starts[first] != place) return;
  const auto is_in_pair = [&](int64_t i) {
    return i - first < p.seq - place && p.starts[i] == place;
  };
  double chosen = 0;
  double rejected = 0;
  double reference = 0;
  for (int64_t i = first + lane_index(); is_in_pair(i); i += kWarp) {
    const double term = double{p.sides[i]} * p.losses[i];
    chosen -= p.sides[i] > 0 ? term : 0;
    rejected += p.sides[i] > 0 ? 0 : term;
    reference += p.references[i];
  }
  const PreferenceLoss::Terms terms =
      p.loss.of(warp_sum(chosen), warp_sum(rejected), warp_sum(reference));
  for (int64_t i = first + lane_index(); is_in_pair(i); i += kWarp) {
    const double slope = double{p.shares[first]} * fabsf(p.sides[i]) *
                         (p.sides[i] > 0 ? terms.dchosen : terms.drejected);
    p.weights[i] = p.base_weights[i] - static_cast<float>(slope);
  }
}

bool preference_weights(Launch& launch, const PreferenceWeights& op) {
  const PairPlanes& pairs = op.pairs;
  launch(preference_weights_kernel,
         {ceil_div(op.losses.size(), kPairThreads / kWarp), kPairThreads},
         {op.losses.as<float>(), op.base_weights.as<float>(), pairs.sides.as<float>(),
          pairs.references.as<float>(), pairs.shares.as<float>(), pairs.starts.as<int32_t>(),
          op.weights.as<float>(), op.losses.size(), static_cast<int>(op.losses.cols()), op.loss});
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric, {variant("warp", preference_weights, {"kind", "beta", "margin"})});
});

}  // namespace
}  // namespace kiln::cuda
