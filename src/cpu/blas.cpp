#include "cpu/blas.h"

#include <cblas.h>

namespace kiln::cpu {

void set_up_blas() {
  // OpenBLAS's OpenMP build already stays on the calling thread inside a parallel region, and for
  // it this call would shrink OpenMP's own pool.
  if (openblas_get_parallel() == OPENBLAS_THREAD) openblas_set_num_threads(1);
}

void multiply(Extents size, float alpha, Strided a, Strided b, float beta, Strided out) {
  const auto form = [](Strided matrix) { return matrix.transposed ? CblasTrans : CblasNoTrans; };
  const auto narrow = [](int64_t value) { return static_cast<blasint>(value); };
  cblas_sgemm(CblasRowMajor, form(a), form(b), narrow(size.m), narrow(size.n), narrow(size.k),
              alpha, a.data, narrow(a.stride), b.data, narrow(b.stride), beta, out.data,
              narrow(out.stride));
}

}  // namespace kiln::cpu
