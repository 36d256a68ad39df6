#include "ops/swiglu.h"
#include "lab/cases/maker.h"

namespace kiln::lab {
namespace {

Swiglu forward(Maker& m) {
  return {m.normal(m.activation(2 * m.s.mlp), 2), m.blank(m.activation(m.s.mlp))};
}

template <bool WithY>
SwigluBackward backward(Maker& m) {
  const Swiglu op = forward(m);
  return {m.normal(op.y.shape()), op.x, m.blank(op.x.shape()), WithY ? op.y : Tensor()};
}

/// An adapter's rank in the cases with one.
constexpr int64_t kRank = 16;

template <bool Adapted>
LowRankTerm forward_term(Maker& m) {
  if (!Adapted) return {};
  return {m.normal(m.activation(2 * kRank)), m.matrix(2 * m.s.mlp, 2 * kRank)};
}

template <bool Adapted>
LowRankTerm backward_term(Maker& m) {
  if (!Adapted) return {};
  return {m.normal(m.activation(kRank)), m.normal({kRank, m.s.mlp}, 0.25F)};
}

template <bool Adapted>
MatmulSwiglu fused(Maker& m) {
  return {m.normal(m.activation(m.s.channels)), m.matrix(2 * m.s.mlp, m.s.channels),
          forward_term<Adapted>(m), m.blank(m.activation(2 * m.s.mlp)),
          m.blank(m.activation(m.s.mlp))};
}

template <bool Adapted, bool WithY>
MatmulSwigluBackward fused_backward(Maker& m) {
  const Swiglu op = forward(m);
  return {m.normal(m.activation(m.s.channels)),
          m.matrix(Projection::kDown),
          backward_term<Adapted>(m),
          op.x,
          m.blank(op.x.shape()),
          WithY ? op.y : Tensor()};
}

/// An adapter needs the result in the working precision, and otherwise it is cast.
template <bool Adapted>
Fp8MatmulSwiglu fp8_fused(Maker& m) {
  const Shape hidden = m.activation(m.s.mlp);
  return {m.product(m.activation(m.s.channels), 2 * m.s.mlp, DType::kE4M3),
          forward_term<Adapted>(m), m.blank(m.activation(2 * m.s.mlp)),
          Adapted ? m.blank(hidden) : Tensor(),
          Adapted ? Fp8Tensor() : m.cast(hidden, DType::kE4M3)};
}

template <bool Adapted>
Fp8MatmulSwigluBackward fp8_fused_backward(Maker& m) {
  const Swiglu op = forward(m);
  return {m.product(m.activation(m.s.channels), m.s.mlp, DType::kE5M2),
          backward_term<Adapted>(m),
          op.x,
          Adapted ? m.blank(op.x.shape()) : Tensor(),
          Adapted ? op.y : Tensor(),
          Adapted ? Fp8Tensor() : m.cast(op.x.shape(), DType::kE5M2)};
}

template <auto Make>
auto with_gelu(Maker& m) {
  auto op = Make(m);
  op.gelu = true;
  return op;
}

const Registration<Case> kCases([] {
  return std::vector{make_case(forward),
                     make_case(backward<false>),
                     make_case(backward<true>, "with y"),
                     make_case(fused<false>),
                     make_case(fused<true>, "adapter"),
                     make_case(fused_backward<false, false>),
                     make_case(fused_backward<false, true>, "with y"),
                     make_case(fused_backward<true, true>, "with y, adapter"),
                     make_case(fp8_fused<false>),
                     make_case(fp8_fused<true>, "adapter"),
                     make_case(fp8_fused_backward<false>),
                     make_case(fp8_fused_backward<true>, "with y, adapter"),
                     make_case(with_gelu<forward>, "gelu"),
                     make_case(with_gelu<backward<true>>, "gelu"),
                     make_case(with_gelu<fused<true>>, "gelu, adapter"),
                     make_case(with_gelu<fused_backward<true, true>>, "gelu, adapter"),
                     make_case(with_gelu<fp8_fused<false>>, "gelu"),
                     make_case(with_gelu<fp8_fused<true>>, "gelu, adapter"),
                     make_case(with_gelu<fp8_fused_backward<false>>, "gelu"),
                     make_case(with_gelu<fp8_fused_backward<true>>, "gelu, adapter")};
});

}  // namespace
}  // namespace kiln::lab
