#include "ops/norm_add.h"
#include "lab/float64/arithmetic.h"

namespace kiln::lab::float64 {
namespace {

void compute(const NormAdd& op, Values& v) {
  const int64_t cols = op.x.cols();
  for (int64_t row = 0; row < op.x.rows(); ++row) {
    const double* x = &v["x"][row * cols];
    const double rstd = v["rstd"][row] =
        1 / std::sqrt(std::inner_product(x, x + cols, x, 0.0) / real(cols) + op.epsilon);
    for (int64_t c = 0; c < cols; ++c)
      v["y"][row * cols + c] = (v["skip"][row * cols + c] + x[c] * rstd * v["weight"][c]) *
                               (op.multiplier ? v["multiplier"][0] : 1);
  }
}

const Registration<Reference> kReferences([] { return std::vector{reference<NormAdd>(compute)}; });

}  // namespace
}  // namespace kiln::lab::float64
