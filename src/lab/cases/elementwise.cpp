#include "lab/cases/maker.h"
#include "ops/convert.h"
#include "ops/dropout.h"
#include "ops/scale_add.h"

namespace kiln::lab {
namespace {

Dropout dropout(Maker& m) {
  const Shape shape = m.activation(m.s.channels);
  return {m.normal(shape), m.blank(shape), {0.1F, &kClock, 1}};
}

Convert convert(Maker& m) {
  const Shape wte{m.padded_vocab(), m.s.channels};
  return {m.normal(wte, 1, 0, DType::kF32), m.blank(wte)};
}

ScaleAdd scale(Maker& m) {
  const Shape shape = m.activation(m.s.channels);
  return {.x = m.normal(shape), .y = m.blank(shape), .factor = 0.3F};
}

ScaleAdd add(Maker& m) {
  ScaleAdd op = scale(m);
  op.addend = m.normal(op.x.shape());
  return op;
}

const Registration<Case> kCases([] {
  return std::vector{make_case(dropout), make_case(convert), make_case(scale),
                     make_case(add, "with an addend")};
});

}  // namespace
}  // namespace kiln::lab
