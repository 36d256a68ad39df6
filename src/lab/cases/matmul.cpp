#include "ops/matmul.h"
#include "lab/cases/maker.h"

namespace kiln::lab {
namespace {

using enum Projection;

template <Projection Which, bool WithBias = true>
Matmul forward(Maker& m) {
  return {m.normal(m.activation(m.inputs(Which))), m.matrix(Which),
          WithBias ? m.normal({m.outputs(Which)}) : Tensor(),
          m.blank(m.activation(m.outputs(Which)))};
}

template <Projection Which>
MatmulInputGrad input_grad(Maker& m) {
  return {m.normal(m.activation(m.outputs(Which))), m.matrix(Which),
          m.blank(m.activation(m.inputs(Which)))};
}

template <Projection Which>
MatmulWeightGrad weight_grad(Maker& m) {
  return {m.normal(m.activation(m.outputs(Which))), m.normal(m.activation(m.inputs(Which))),
          m.gradient({m.outputs(Which), m.inputs(Which)}), m.s.accumulate};
}

BiasGrad bias_grad(Maker& m) {
  return {m.normal(m.activation(m.s.mlp)), m.gradient({m.s.mlp}), m.s.accumulate};
}

const Registration<Case> kCases([] {
  return std::vector{
      make_case(forward<kQkv>, "qkv"),       make_case(forward<kProj>, "proj"),
      make_case(forward<kDown>, "down"),     make_case(forward<kProj, false>, "proj, no bias"),
      make_case(input_grad<kQkv>, "qkv"),    make_case(input_grad<kProj>, "proj"),
      make_case(input_grad<kUp>, "up"),      make_case(weight_grad<kQkv>, "qkv"),
      make_case(weight_grad<kProj>, "proj"), make_case(weight_grad<kUp>, "up"),
      make_case(weight_grad<kDown>, "down"), make_case(bias_grad)};
});

}  // namespace
}  // namespace kiln::lab
