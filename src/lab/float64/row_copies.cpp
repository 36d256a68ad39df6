#include "ops/row_copies.h"
#include "lab/float64/arithmetic.h"

namespace kiln::lab::float64 {
namespace {

void compute(const SumCopies& op, Values& v) {
  const int64_t cols = op.y.cols();
  const Vector& x = v["x"];
  Vector& y = v["y"];
  for (int64_t row = 0; row < op.y.rows(); ++row) {
    for (int64_t copy = whole(v["firsts"][row]); copy >= 0; copy = whole(v["nexts"][copy])) {
      for (int64_t c = 0; c < cols; ++c) y[row * cols + c] += x[copy * cols + c];
    }
  }
}

void compute(const ScaleRows& op, Values& v) {
  const Vector& factors = v["factors"];
  Vector& x = v["x"];
  for (int64_t i = 0; i < op.x.size(); ++i) x[i] *= factors[i / op.x.cols()];
}

const Registration<Reference> kReferences([] {
  return std::vector{reference<SumCopies>(compute), reference<ScaleRows>(compute)};
});

}  // namespace
}  // namespace kiln::lab::float64
