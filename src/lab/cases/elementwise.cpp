#include "lab/cases/maker.h"
#include "ops/add_columns.h"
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

ScaleAdd shift(Maker& m) {
  ScaleAdd op = scale(m);
  op.offset = 1;
  op.multiplier = m.norm_weight(1);
  return op;
}

/// Between qkv and a sum of gradients of its keys and values.
template <bool ToSum>
AddColumns add_columns(Maker& m) {
  const AttentionShape shape = m.attention();
  const Tensor qkv = m.normal(m.activation(shape.qkv_width()));
  const Tensor sum = m.normal(m.activation(2 * shape.kv_width()), 1, 0, DType::kF32);
  return {ToSum ? qkv : sum, ToSum ? sum : qkv, sum.cols()};
}

const Registration<Case> kCases([] {
  return std::vector{make_case(dropout),
                     make_case(convert),
                     make_case(scale),
                     make_case(add, "with an addend"),
                     make_case(shift, "with a multiplier and an offset"),
                     make_case(add_columns<true>, "to fp32"),
                     make_case(add_columns<false>, "from fp32")};
});

}  // namespace
}  // namespace kiln::lab
