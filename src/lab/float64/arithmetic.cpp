#include "lab/float64/arithmetic.h"

#include <cblas.h>

namespace kiln::lab::float64 {

void add_product(Vector& out, int64_t n, int64_t depth, const Matrix& a, const Matrix& b) {
  const auto form = [](const Matrix& m) { return m.transposed ? CblasTrans : CblasNoTrans; };
  const auto narrow = [](int64_t value) { return static_cast<blasint>(value); };
  cblas_dgemm(CblasRowMajor, form(a), form(b), narrow(std::ssize(out) / n), narrow(n),
              narrow(depth), 1, a.values.data(), narrow(a.cols), b.values.data(), narrow(b.cols), 1,
              out.data(), narrow(n));
}

}  // namespace kiln::lab::float64
