#include "lab/float64/arithmetic.h"
#include "ops/convert.h"
#include "ops/dropout.h"

namespace kiln::lab::float64 {
namespace {

void compute(const Dropout& op, Values& v) {
  const DropoutMask mask = op.dropout.mask();
  for (int64_t i = 0; i < op.x.size(); ++i) v["y"][i] = v["x"][i] * mask.factor(i);
}
void compute(const Convert& /*op*/, Values& v) { v["y"] = v["x"]; }

const Registration<Reference> kReferences([] {
  return std::vector{reference<Dropout>(compute), reference<Convert>(compute)};
});

}  // namespace
}  // namespace kiln::lab::float64
