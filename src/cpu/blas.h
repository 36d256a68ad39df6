#pragma once

#include "ops/gemm.h"

namespace kiln::cpu {

/// Keeps BLAS off threads of its own, so that OpenMP's pool is the only one.
void set_up_blas();

/// A row-major matrix within a larger one.
struct Strided {
  float* data;
  int64_t stride;
  bool transposed = false;  ///< Used as its transpose.

  [[nodiscard]] Strided t() const { return {data, stride, !transposed}; }
  /// From a row and a column on, counted as the matrix is used.
  [[nodiscard]] Strided from(int64_t row, int64_t col) const {
    return {data + (transposed ? col * stride + row : row * stride + col), stride, transposed};
  }
};

struct Extents {
  int64_t m, n, k;
};

/// out (m, n) = alpha · a (m, k) · b (k, n) + beta · out. Call it inside a parallel region.
void multiply(Extents size, float alpha, Strided a, Strided b, float beta, Strided out);

/// On all threads, for fp32 operands.
void multiply(const Gemm& gemm);

}  // namespace kiln::cpu
