#include "cuda/kernels/pack.cuh"
#include "ops/adamw.h"

namespace kiln::cuda {
namespace {

struct State {
  const float* norm;
  const uint8_t* decays;
  float *m, *v, *master;
  uint16_t* rounded;
  int64_t count;
};

/// One launch for all parameters. W is 4 or 1.
template <class G, int W>
__global__ void __launch_bounds__(1024)
    adamw_kernel(unsigned /*node*/, AdamWRule rule, State s, const G* grad) {
  using P = Pack<float, W>;
  const int64_t at = thread_index() * W;
  if (at >= s.count) return;
  const Pack<G, W> g = Pack<G, W>::load(grad + at);
  Floats<W> m = P::load(s.m + at).floats();
  Floats<W> v = P::load(s.v + at).floats();
  Floats<W> weight = P::load(s.master + at).floats();
  const float decay = s.decays[at / kParameterGranule] != 0 ? rule.shrink : 0;
  const float norm = *s.norm;
  const bool apply = isfinite(norm);
  const float scale = rule.settings.gradient_scale(norm);
  struct alignas(2 * W) Rounded {
    uint16_t bits[W];
  } rounded{};
#pragma unroll
  for (int j = 0; j < W; ++j) {
    rule.update(g[j] * scale, decay, m[j], v[j], weight[j]);
    rounded.bits[j] = to_bf16_stochastic(weight[j], rule.rounding.bits16(at + j));
  }
  if (!apply) return;
  P::of(m).store(s.m + at);
  P::of(v).store(s.v + at);
  P::of(weight).store(s.master + at);
  if (s.rounded != nullptr) *reinterpret_cast<Rounded*>(s.rounded + at) = rounded;
}

bool adamw_packed(Launch& launch, const AdamW& op) {
  const int threads = launch.block_size(256);
  const bool packed = all_aligned(op.grad, op.m, op.v, op.master, op.rounded);
  const State state{op.norm.as<float>(), op.decays.as<uint8_t>(), op.m.as<float>(),
                    op.v.as<float>(),    op.master.as<float>(),   op.rounded.as<uint16_t>(),
                    op.master.size()};
  dispatch(op.grad.dtype(), [&]<class G>(G) {
    launch.node(
        packed ? adamw_kernel<G, 4> : adamw_kernel<G, 1>,
        {ceil_div(state.count, int64_t{threads} * (packed ? 4 : 1)), threads},
        [settings = op.settings, clock = op.clock] { return AdamWRule::at(settings, *clock); },
        state, op.grad.as<G>());
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric,
                 {variant("packed", adamw_packed, {"rounded", "settings", "clock"})});
});

}  // namespace
}  // namespace kiln::cuda
