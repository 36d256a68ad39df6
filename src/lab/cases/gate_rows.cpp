#include "ops/gate_rows.h"
#include "lab/cases/maker.h"

namespace kiln::lab {
namespace {

GateRows gate_rows(Maker& m) {
  const Shape x = m.activation(m.s.channels);
  return {m.normal(x), m.normal(m.activation(1), 2, 0, DType::kF32), m.blank(x)};
}

GateRowsBackward backward(Maker& m) {
  const GateRows op = gate_rows(m);
  return {m.normal(op.x.shape()), op.x, op.logits, op.y, m.blank(op.logits.shape())};
}

const Registration<Case> kCases([] {
  return std::vector{make_case(gate_rows), make_case(backward)};
});

}  // namespace
}  // namespace kiln::lab
