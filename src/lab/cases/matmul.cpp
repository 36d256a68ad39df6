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

/// These add to what an adapter has left in the output.
Matmul forward_onto(Maker& m) {
  Matmul op = forward<kProj>(m);
  return {op.x, op.weight, op.bias, m.normal(op.y.shape()), true};
}

MatmulInputGrad input_grad_onto(Maker& m) {
  MatmulInputGrad op = input_grad<kProj>(m);
  return {op.dy, op.weight, m.normal(op.dx.shape()), true};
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
      make_case(forward<kQkv>, "qkv"),        make_case(forward<kProj>, "proj"),
      make_case(forward<kDown>, "down"),      make_case(forward<kProj, false>, "proj, no bias"),
      make_case(input_grad<kQkv>, "qkv"),     make_case(input_grad<kProj>, "proj"),
      make_case(input_grad<kUp>, "up"),       make_case(weight_grad<kQkv>, "qkv"),
      make_case(weight_grad<kProj>, "proj"),  make_case(weight_grad<kUp>, "up"),
      make_case(weight_grad<kDown>, "down"),  make_case(bias_grad),
      make_case(forward_onto, "proj, added"), make_case(input_grad_onto, "proj, added")};
});

}  // namespace
}  // namespace kiln::lab
