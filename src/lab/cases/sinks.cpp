#include "ops/sinks.h"
#include "lab/cases/maker.h"
#include "ops/scale_add.h"

namespace kiln::lab {
namespace {

AddSinks add_sinks(Maker& m) {
  return {m.normal({m.s.heads}, 1, 0, DType::kF32),
          m.normal(m.activation(m.attention().query_width())),
          m.normal({m.s.batch, m.s.heads, m.s.seq}, 2, 0, DType::kF32)};
}

SinksBackward backward(Maker& m) {
  const AddSinks op = m.ran(add_sinks(m));
  // With a dy that leans towards y, the terms of the sum do not cancel.
  const Tensor dy = m.normal(op.y.shape());
  m.executor().run(ScaleAdd{.x = op.y, .addend = dy, .y = dy, .factor = 2});
  return {dy, op.y, op.lse, op.sinks, m.gradient(op.sinks.shape()), m.s.accumulate};
}

const Registration<Case> kCases([] {
  return std::vector{make_case(add_sinks), make_case(backward)};
});

}  // namespace
}  // namespace kiln::lab
