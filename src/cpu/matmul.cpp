#include <omp.h>

#include "cpu/blas.h"
#include "cpu/kernels.h"
#include "cpu/simd.h"
#include "ops/gemm.h"

namespace kiln::cpu {
namespace {

/// Each thread takes a strip of the output. The longer side is cut, so that the operand which
/// every thread must pack whole is the smaller one.
bool run_gemm(const Call& call, const Gemm& gemm) {
  if (call.dry()) return true;
  const Strided a{gemm.a.as<float>(), gemm.a.cols(), gemm.a_transposed};
  const Strided b{gemm.b.as<float>(), gemm.b.cols(), gemm.b_transposed};
  const Strided out{gemm.out.as<float>(), gemm.n()};
  const auto* bias = gemm.bias.as<float>();
  const Extents whole{gemm.m(), gemm.n(), gemm.k()};
  const bool by_rows = whole.m > whole.n;
  const int64_t length = by_rows ? whole.m : whole.n;
  const int64_t strip = round_up(ceil_div(length, omp_get_max_threads()), 16);
  for_pieces(length, strip, [&](int64_t first, int64_t count) {
    const int64_t row = by_rows ? first : 0;
    const int64_t col = by_rows ? 0 : first;
    const Extents part{by_rows ? count : whole.m, by_rows ? whole.n : count, whole.k};
    for (int64_t r = 0; bias != nullptr && r < part.m; ++r) {
      std::copy_n(bias + col, part.n, out.from(row + r, col).data);
    }
    multiply(part, 1, a.from(row, 0), b.from(0, col), bias != nullptr || gemm.accumulate ? 1 : 0,
             out.from(row, col));
  });
  return true;
}

}  // namespace

bool linear(Call& call, const Linear& op) { return run_gemm(call, gemm_of(op)); }
bool linear_input_grad(Call& call, const LinearInputGrad& op) {
  return run_gemm(call, gemm_of(op));
}
bool linear_weight_grad(Call& call, const LinearWeightGrad& op) {
  return run_gemm(call, gemm_of(op));
}

}  // namespace kiln::cpu
