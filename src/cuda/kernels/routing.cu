#include "cuda/kernels/routing.cuh"
#include "cuda/kernels/warp_rows.cuh"

namespace kiln::cuda {
namespace {

/// Calls body(expert, whether a lane has picked it, that lane's `value` or 0) for this lane's
/// experts.
template <class T, class Body>
__device__ void for_each_expert(const RouterView<T>& r, int picked, float2 value,
                                const Body& body) {
  for (int first = 0; first < r.experts; first += kWarp) {
    const int expert = first + lane_index();
    int holder = -1;
    for (int j = 0; j < r.picks; ++j)
      holder = __shfl_sync(kAllLanes, picked, j) == expert ? j : holder;
    const float2 held{__shfl_sync(kAllLanes, value.x, max(holder, 0)),
                      __shfl_sync(kAllLanes, value.y, max(holder, 0))};
    if (expert < r.experts) body(expert, holder >= 0, holder >= 0 ? held : float2{});
  }
}

template <class T>
__global__ void __launch_bounds__(kWarpRowThreads)
    route_kernel(RouterView<T> r, int64_t tokens, const float* logits, float* probabilities,
                 int32_t* picks, float* gates, T* spread) {
  await_previous_kernel();
  const int64_t token = warp_row();
  if (token >= tokens) return;
  const int each = r.picks;
  const Pick own = pick_experts(r, logits + token * r.experts, probabilities + token * r.experts);
  if (const int64_t place = token * each + lane_index(); lane_index() < each) {
    picks[place] = own.expert;
    gates[place] = own.gate;
  }
  if (spread == nullptr) return;
  for_each_expert(r, own.expert, {own.gate, 0}, [&](int expert, bool, float2 gate) {
    spread[token * r.experts + expert] = gate.x;
  });
}

bool route(Launch& launch, const Route& op) {
  dispatch(op.rule.bias ? op.rule.bias.dtype() : op.spread.dtype(), [&]<class T>(T) {
    launch(route_kernel<T>, warp_for_each(op.picks.rows()),
           RouterView<T>(op.rule, op.logits.cols(), op.picks.cols()), op.picks.rows(),
           op.logits.as<float>(), op.probabilities.as<float>(), op.picks.as<int32_t>(),
           op.gates.as<float>(), op.spread.as<T>());
  });
  return true;
}

template <class T>
struct BackwardProblem {
  RouterView<T> router;
  int64_t tokens;
  const float *probabilities, *dgates, *pooled, *counted;
  const int32_t* picks;
  const T* dspread;
  T *dlogits, *scale_shares;
  float balance_weight;
};

template <class T>
__global__ void __launch_bounds__(kWarpRowThreads)
    route_backward_kernel(const __grid_constant__ BackwardProblem<T> b) {
  await_previous_kernel();
  const RouterView<T>& r = b.router;
  const int64_t token = warp_row();
  if (token >= b.tokens) return;
  const int64_t row = token * r.experts;
  const float* p = b.probabilities + row;
  const bool has_pick = lane_index() < r.picks;
  const int picked = has_pick ? b.picks[token * r.picks + lane_index()] : -1;
  const float own_p = has_pick ? p[picked] : 0;
  const float inverse = r.renormalise ? 1 / warp_reduce<Add>(own_p) : 1;
  // The gate's share of the softmax times its gradient, before and after the scale.
  float2 share{};
  if (has_pick) {
    const float of_spread = b.dspread != nullptr ? static_cast<float>(b.dspread[row + picked]) : 0;
    share.x = own_p * inverse * (b.dgates[token * r.picks + lane_index()] + of_spread);
    share.y = share.x * r.scale_of(picked);
  }
  const float total = warp_reduce<Add>(share.y);
  float slope = 0;
  float mean_picks = 0;
  if (b.pooled != nullptr) {
    float all_picks = 0;
    for (int e = lane_index(); e < r.experts; e += kWarp) {
      all_picks += b.pooled[e];
      mean_picks += p[e] * b.pooled[e];
    }
    slope = b.counted[token] *
            balance_slope(b.balance_weight, r.experts, r.picks, warp_reduce<Add>(all_picks));
    mean_picks = warp_reduce<Add>(mean_picks);
  }
  for_each_expert(r, picked, share, [&](int e, bool is_picked, float2 own) {
    float dz = own.y - (is_picked || !r.renormalise ? p[e] * inverse * total : 0);
    if (b.pooled != nullptr) dz += slope * p[e] * (b.pooled[e] - mean_picks);
    b.dlogits[row + e] = r.factor * dz;
    if (b.scale_shares != nullptr) b.scale_shares[row + e] = own.x;
  });
}

bool route_backward(Launch& launch, const RouteBackward& op) {
  dispatch(op.dlogits.dtype(), [&]<class T>(T) {
    launch(route_backward_kernel<T>, warp_for_each(op.picks.rows()),
           BackwardProblem<T>{{op.rule, op.dlogits.cols(), op.picks.cols()},
                              op.picks.rows(),
                              op.probabilities.as<float>(),
                              op.dgates.as<float>(),
                              op.balance.pooled.as<float>(),
                              op.balance.counted.as<float>(),
                              op.picks.as<int32_t>(),
                              op.dspread.as<T>(),
                              op.dlogits.as<T>(),
                              op.scale_shares.as<T>(),
                              op.balance.weight});
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kGeneric,
      {variant("warp", route, {"router_bias", "scales", "factor", "renormalise", "spread"}),
       variant("warp", route_backward,
               {"router_bias", "scales", "factor", "renormalise", "dspread", "pooled", "counted",
                "weight", "scale_shares"})});
});

}  // namespace
}  // namespace kiln::cuda
