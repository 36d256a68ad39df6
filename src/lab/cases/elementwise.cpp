#include "lab/cases/maker.h"
#include "ops/convert.h"
#include "ops/dropout.h"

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

const Registration<Case> kCases([] { return std::vector{make_case(dropout), make_case(convert)}; });

}  // namespace
}  // namespace kiln::lab
