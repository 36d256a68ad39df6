#include "ops/gate.h"
#include "lab/cases/maker.h"
#include "ops/qkv_layout.h"

namespace kiln::lab {
namespace {

/// The gates lie between the queries.
Gate of_attention(Maker& m) {
  const AttentionShape s = m.attention();
  const Shape y = m.activation(s.query_width());
  return {.gates = m.normal(m.activation(QkvLayout{.gated = true}.width(s)), 2),
          .values = m.normal(y),
          .y = m.blank(y),
          .gate_columns = {s.head_size, s.head_size, 2 * s.head_size}};
}

/// The values are the second of three layers' inputs.
Gate of_layer_input(Maker& m) {
  const int64_t size = m.s.head_size;
  const Shape y = m.activation(size);
  return {.gates = m.normal(y, 2),
          .values = m.normal(m.activation(3 * size)),
          .y = m.blank(y),
          .value_columns = {size, size, size},
          .gelu = true};
}

template <Gate (*Forward)(Maker&), bool Frozen = false>
GateBackward backward(Maker& m) {
  const Gate op = Forward(m);
  return {m.normal(op.y.shape()),
          op.gates,
          op.values,
          m.normal(op.gates.shape(), 0.01F),
          Frozen ? Tensor() : m.normal(op.values.shape(), 0.01F),
          op.gate_columns,
          op.value_columns,
          op.gelu};
}

const Registration<Case> kCases([] {
  return std::vector{make_case(of_attention, "attention"), make_case(of_layer_input, "layer input"),
                     make_case(backward<of_attention>, "attention"),
                     make_case(backward<of_layer_input>, "layer input"),
                     make_case(backward<of_layer_input, true>, "frozen layer input")};
});

}  // namespace
}  // namespace kiln::lab
