#include "lab/float64/arithmetic.h"
#include "ops/add_columns.h"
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
    v["y"][i] = op.factor * (op.multiplier ? v["multiplier"][0] : 1) * v["x"][i] +
                (op.addend ? v["addend"][i] : 0) + op.offset;
}

void compute(const AddColumns& op, Values& v) {
  for (int64_t row = 1; row <= op.x.rows(); ++row) {
    for (int64_t back = 1; back <= op.count; ++back)
      v["y"][row * op.y.cols() - back] += v["x"][row * op.x.cols() - back];
  }
}

const Registration<Reference> kReferences([] {
  return std::vector{reference<Dropout>(compute), reference<Convert>(compute),
                     reference<ScaleAdd>(compute), reference<AddColumns>(compute)};
});

}  // namespace
}  // namespace kiln::lab::float64
