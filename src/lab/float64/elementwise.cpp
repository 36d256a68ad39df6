#include "lab/float64/arithmetic.h"
#include "ops/convert.h"
#include "ops/dropout.h"
#include "ops/scale_add.h"

namespace kiln::lab::float64 {
namespace {

void compute(const Dropout& op, Values& v) {
  const DropoutMask mask = op.dropout.mask();
  for (int64_t i = 0; i < op.x.size(); ++i) v["y"][i] = v["x"][i] * mask.factor(i);
}
void compute(const Convert& /*op*/, Values& v) { v["y"] = v["x"]; }

void compute(const ScaleAdd& op, Values& v) {
  for (int64_t i = 0; i < op.x.size(); ++i)
    v["y"][i] = op.factor * v["x"][i] + (op.addend ? v["addend"][i] : 0);
}

const Registration<Reference> kReferences([] {
  return std::vector{reference<Dropout>(compute), reference<Convert>(compute),
                     reference<ScaleAdd>(compute)};
});

}  // namespace
}  // namespace kiln::lab::float64
