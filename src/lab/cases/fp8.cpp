#include "lab/cases/maker.h"

namespace kiln::lab {
namespace {

using enum Projection;

Fp8Cast cast_gradient(Maker& m) {
  const Shape shape = m.activation(m.s.channels);
  return {m.normal(shape), m.cast(shape, DType::kE5M2)};
}

/// The forward pass takes a weight's rows, and the backward pass its columns.
template <bool Forward>
Fp8Cast cast_weight(Maker& m) {
  const Tensor weight = m.matrix(kUp);
  Fp8Tensor cast = m.cast(weight.shape(), DType::kE4M3);
  cast.interleaved = false;
  (Forward ? cast.columns : cast.rows) = {};
  return {weight, cast};
}

Fp8Cast measure(Maker& m) {
  Fp8Cast op = cast_gradient(m);
  op.cast.rows = op.cast.columns = {};
  return op;
}

template <Projection Which>
Fp8Matmul forward(Maker& m) {
  return {m.product(m.activation(m.inputs(Which)), m.outputs(Which), DType::kE4M3),
          m.normal({m.outputs(Which)}), m.blank(m.activation(m.outputs(Which)))};
}

Fp8Matmul forward_onto(Maker& m) {
  const Fp8Matmul op = forward<kProj>(m);
  return {op.product, op.bias, m.normal(op.y.shape()), true};
}

Fp8Matmul input_grad(Maker& m) {
  return {m.product(m.activation(m.outputs(kQkv)), m.s.channels, DType::kE5M2),
          {},
          m.blank(m.activation(m.s.channels))};
}

template <Projection Which>
Fp8Matmul weight_grad(Maker& m) {
  return {m.product({m.outputs(Which), m.s.batch * m.s.seq}, m.inputs(Which), DType::kE5M2),
          {},
          m.gradient({m.outputs(Which), m.inputs(Which)}),
          m.s.accumulate};
}

Fp8Rescale rescale(Maker& m) {
  const int64_t scales = 24 * m.s.layers;
  return {m.uniform({3, scales}), m.uniform({scales, kScaleFloats}), 0.9F};
}

Fp8Dither dither(Maker& m) {
  const Tensor scales = m.uniform({24 * m.s.layers, kScaleFloats});
  return {scales, m.blank(scales.shape(), DType::kF32), &kClock};
}

const Registration<Case> kCases([] {
  return std::vector{make_case(cast_gradient, "gradient"),
                     make_case(cast_weight<true>, "weight"),
                     make_case(cast_weight<false>, "weight, transposed"),
                     make_case(measure, "amax alone"),
                     make_case(forward<kQkv>, "qkv"),
                     make_case(forward<kDown>, "down"),
                     make_case(input_grad, "qkv's input gradient"),
                     make_case(weight_grad<kProj>, "proj's weight gradient"),
                     make_case(weight_grad<kUp>, "up's weight gradient"),
                     make_case(forward_onto, "proj, added"),
                     make_case(rescale),
                     make_case(dither)};
});

}  // namespace
}  // namespace kiln::lab
