#include "ops/norm.h"
#include "lab/cases/maker.h"
#include "ops/norm_add.h"

namespace kiln::lab {
namespace {

template <bool WithBranch, bool Rms>
LayerNorm forward(Maker& m) {
  const Shape shape = m.activation(m.s.channels);
  const Shape per_row{m.s.batch * m.s.seq};
  return {.x = m.normal(shape, 2, 1),
          .branch = WithBranch ? m.normal(shape) : Tensor(),
          .weight = m.norm_weight(m.s.channels),
          .bias = Rms ? Tensor() : m.normal({m.s.channels}, 1, 0, DType::kF32),
          .sum = WithBranch ? m.blank(shape) : Tensor(),
          .y = m.blank(shape),
          .mean = Rms ? Tensor() : m.blank(per_row, DType::kF32),
          .rstd = m.blank(per_row, DType::kF32),
          .epsilon = 0.25F,  // So large that a kernel with an epsilon of its own would fail.
          .rms = Rms};
}

template <bool InBlock, bool Rms, bool Frozen = false>
LayerNormBackward backward(Maker& m) {
  const LayerNorm norm = m.ran(forward<false, Rms>(m));
  const auto gradient = [&](bool wanted) {
    return wanted && !Frozen ? m.gradient({m.s.channels}) : Tensor();
  };
  return {.dy = m.normal(norm.x.shape()),
          .dskip = InBlock ? m.normal(norm.x.shape()) : Tensor(),
          .x = norm.x,
          .mean = norm.mean,
          .rstd = norm.rstd,
          .weight = norm.weight,
          .dx = m.blank(norm.x.shape()),
          .dweight = gradient(true),
          .dbias = gradient(!Rms),
          .dx_bias = gradient(InBlock && !Rms),
          .rms = Rms,
          .accumulate = m.s.accumulate};
}

template <bool Rms>
Fp8LayerNorm fp8_forward(Maker& m) {
  LayerNorm plain = forward<true, Rms>(m);
  plain.y = {};
  return {plain, m.cast(plain.x.shape(), DType::kE4M3)};
}

template <bool Rms>
Fp8LayerNormBackward fp8_backward(Maker& m) {
  return {backward<true, Rms>(m), m.cast(m.activation(m.s.channels), DType::kE5M2)};
}

template <bool WithMultiplier>
NormAdd norm_add(Maker& m) {
  const LayerNorm norm = forward<true, true>(m);
  return {norm.x, norm.branch, norm.weight, WithMultiplier ? m.norm_weight(1) : Tensor(),
          norm.y, norm.rstd,   norm.epsilon};
}

const Registration<Case> kCases([] {
  return std::vector{make_case(forward<false, false>),
                     make_case(forward<true, false>, "with layernorm", "residual"),
                     make_case(forward<true, true>, "with residual", "rmsnorm"),
                     make_case(backward<true, false>, "with residual"),
                     make_case(backward<false, false>, "alone"),
                     make_case(backward<true, true>, "rmsnorm"),
                     make_case(backward<true, false, true>, "frozen"),
                     make_case(norm_add<false>),
                     make_case(norm_add<true>, "with a multiplier"),
                     make_case(fp8_forward<false>),
                     make_case(fp8_forward<true>, "rmsnorm"),
                     make_case(fp8_backward<false>),
                     make_case(fp8_backward<true>, "rmsnorm")};
});

}  // namespace
}  // namespace kiln::lab
