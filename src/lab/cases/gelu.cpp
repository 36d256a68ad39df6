#include "ops/gelu.h"
#include "lab/cases/maker.h"

namespace kiln::lab {
namespace {

Gelu gelu(Maker& m) { return {m.normal(m.activation(m.s.mlp), 2), m.blank(m.activation(m.s.mlp))}; }

GeluBackward gelu_backward(Maker& m) {
  const Shape hidden = m.activation(m.s.mlp);
  return {m.normal(hidden), m.normal(hidden, 2), m.blank(hidden)};
}

template <bool WithBias>
MatmulGelu fused(Maker& m) {
  const Shape hidden = m.activation(m.s.mlp);
  return {m.normal(m.activation(m.s.channels)), m.matrix(Projection::kUp),
          WithBias ? m.normal({m.s.mlp}) : Tensor(), m.blank(hidden), m.blank(hidden)};
}

template <bool WithBias>
MatmulGeluBackward fused_backward(Maker& m) {
  const Shape hidden = m.activation(m.s.mlp);
  return {m.normal(m.activation(m.s.channels)),
          m.matrix(Projection::kDown),
          m.normal(hidden, 2),
          m.blank(hidden),
          WithBias ? m.gradient({m.s.mlp}) : Tensor(),
          m.s.accumulate};
}

template <bool WithBias>
Fp8MatmulGelu fp8_fused(Maker& m) {
  const Shape hidden = m.activation(m.s.mlp);
  return {m.product(m.activation(m.s.channels), m.s.mlp, DType::kE4M3),
          WithBias ? m.normal({m.s.mlp}) : Tensor(), m.blank(hidden), m.cast(hidden, DType::kE4M3)};
}

template <bool WithBias>
Fp8MatmulGeluBackward fp8_fused_backward(Maker& m) {
  const Shape hidden = m.activation(m.s.mlp);
  return {m.product(m.activation(m.s.channels), m.s.mlp, DType::kE5M2), m.normal(hidden, 2),
          WithBias ? m.gradient({m.s.mlp}) : Tensor(), m.cast(hidden, DType::kE5M2),
          m.s.accumulate};
}

const Registration<Case> kCases([] {
  return std::vector{make_case(gelu),
                     make_case(gelu_backward),
                     make_case(fused<true>),
                     make_case(fused<false>, "no bias"),
                     make_case(fused_backward<true>),
                     make_case(fused_backward<false>, "no bias"),
                     make_case(fp8_fused<true>),
                     make_case(fp8_fused<false>, "no bias"),
                     make_case(fp8_fused_backward<true>),
                     make_case(fp8_fused_backward<false>, "no bias")};
});

}  // namespace
}  // namespace kiln::lab
