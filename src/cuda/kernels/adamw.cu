#include "cuda/kernels/pack.cuh"
#include "ops/adamw.h"

namespace kiln::cuda {
namespace {

struct State {
  const float* norm;
  const uint8_t* decays;
  void *m, *v, *master, *rounded;
  int64_t count, first, whole;
};

/// `first` numbers the draws, of which each element of each tensor has its own.
template <int W>
__device__ void store_stochastic(void* to, int64_t at, const Floats<W>& values, Random random,
                                 int64_t first) {
  struct alignas(2 * W) Rounded {
    uint16_t bits[W];
  } rounded{};
  // Whole packs start on a multiple of four, which lets the compiler share each 64-bit draw.
  const uint64_t index = (first + at) / W * W;
#pragma unroll
  for (int j = 0; j < W; ++j)
    rounded.bits[j] = to_bf16_stochastic(values[j], random.bits16(index + j));
  *reinterpret_cast<Rounded*>(static_cast<uint16_t*>(to) + at) = rounded;
}

/// One launch for all parameters. S is the state's type, and W is 1 or the width of its packs.
template <class G, class S, int W>
__global__ void __launch_bounds__(1024)
    adamw_kernel(unsigned /*node*/, AdamWRule rule, State s, const G* grad) {
  using P = Pack<S, W>;
  const int64_t at = thread_index() * W;
  if (at >= s.count) return;
  const Pack<G, W> g = Pack<G, W>::load(grad + at);
  Floats<W> m = P::load(static_cast<S*>(s.m) + at).floats();
  Floats<W> v = P::load(static_cast<S*>(s.v) + at).floats();
  Floats<W> weight = P::load(static_cast<S*>(s.master) + at).floats();
  const float decay = s.decays[at / kParameterGranule] != 0 ? rule.shrink : 0;
  const float norm = *s.norm;
  const float scale = rule.settings.gradient_scale(norm);
#pragma unroll
  for (int j = 0; j < W; ++j) rule.update(g[j] * scale, decay, m[j], v[j], weight[j]);
  if (!isfinite(norm)) return;
  if constexpr (std::is_same_v<S, float>) {
    P::of(m).store(static_cast<S*>(s.m) + at);
    P::of(v).store(static_cast<S*>(s.v) + at);
    P::of(weight).store(static_cast<S*>(s.master) + at);
    if (s.rounded != nullptr) store_stochastic(s.rounded, at, weight, rule.rounding, s.first);
  } else {
    store_stochastic(s.master, at, weight, rule.rounding, s.first);
    store_stochastic(s.m, at, m, rule.rounding, s.first + s.whole);
    store_stochastic(s.v, at, v, rule.rounding, s.first + 2 * s.whole);
  }
}

bool adamw_packed(Launch& launch, const AdamW& op) {
  const int threads = launch.block_size(256);
  const bool packed = all_aligned(op.grad, op.m, op.v, op.master, op.rounded);
  const State state{op.norm.as<float>(),
                    op.decays.as<uint8_t>(),
                    op.m.data(),
                    op.v.data(),
                    op.master.data(),
                    op.rounded.data(),
                    op.master.size(),
                    op.first,
                    std::max(op.whole, op.master.size())};
  dispatch(op.grad.dtype(), [&]<class G>(G) {
    dispatch_width(op.master.dtype(), packed, [&]<class S, int W>(S, Constant<W>) {
      launch.node(
          adamw_kernel<G, S, W>, {ceil_div(state.count, int64_t{threads} * W), threads},
          [settings = op.settings, clock = op.clock, factor = op.rate_factor] {
            return AdamWRule::at(settings, *clock, factor);
          },
          state, op.grad.as<G>());
    });
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric,
                 {variant("packed", adamw_packed,
                          {"rounded", "settings", "clock", "rate_factor", "first", "whole"})});
});

}  // namespace
}  // namespace kiln::cuda
