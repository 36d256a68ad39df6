#include "ops/swiglu.h"
#include "lab/cases/maker.h"

namespace kiln::lab {
namespace {

Swiglu forward(Maker& m) {
  return {m.normal(m.activation(2 * m.s.mlp), 2), m.blank(m.activation(m.s.mlp))};
}

SwigluBackward backward(Maker& m) {
  const Shape both = m.activation(2 * m.s.mlp);
  return {m.normal(m.activation(m.s.mlp)), m.normal(both, 2), m.blank(both)};
}

const Registration<Case> kCases([] {
  return std::vector{make_case(forward), make_case(backward)};
});

}  // namespace
}  // namespace kiln::lab
