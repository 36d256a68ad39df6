#include <omp.h>

#include "cpu/blas.h"
#include "cpu/dot_matmul.h"
#include "cpu/simd.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

Strided matrix_in(const Tensor& batches, int64_t index, int64_t count, bool transposed = false) {
  return {batches.as<float>() + index * (batches.size() / count), batches.cols(), transposed};
}

/// Each thread takes a strip of the output. The longer side is cut, so that the operand which
/// every thread must pack whole is the smaller one.
void multiply_one(const Gemm& gemm, int64_t batch) {
  const Strided a = matrix_in(gemm.a, batch, gemm.batches, gemm.a_transposed);
  const Strided b = matrix_in(gemm.b, batch, gemm.batches, gemm.b_transposed);
  const Strided out = matrix_in(gemm.out, batch, gemm.batches);
  // What the output starts as. A bias has the same row throughout.
  const bool copies =
      gemm.addend ? gemm.addend.data() != gemm.out.data() : static_cast<bool>(gemm.bias);
  const Strided start =
      gemm.addend ? matrix_in(gemm.addend, batch, gemm.batches) : Strided{gemm.bias.as<float>(), 0};
  const Extents whole{gemm.m(), gemm.n(), gemm.k()};
  const bool by_rows = whole.m > whole.n;
  const int64_t length = by_rows ? whole.m : whole.n;
  const int64_t strip = round_up(ceil_div(length, omp_get_max_threads()), 16);
  for_pieces(length, strip, [&](int64_t first, int64_t count) {
    const int64_t row = by_rows ? first : 0;
    const int64_t col = by_rows ? 0 : first;
    const Extents part{by_rows ? count : whole.m, by_rows ? whole.n : count, whole.k};
    for (int64_t r = row; copies && r < row + part.m; ++r) {
      std::copy_n(start.from(r, col).data, part.n, out.from(r, col).data);
    }
    for (int64_t r = row; gemm.addend && gemm.bias && r < row + part.m; ++r) {
      float* sums = out.from(r, col).data;
      std::transform(sums, sums + part.n, gemm.bias.as<float>() + col, sums, std::plus());
    }
    multiply(part, gemm.factor, a.from(row, 0), b.from(0, col),
             gemm.bias || gemm.addend ? gemm.addend_factor : 0, out.from(row, col));
  });
}

template <class TypedOp>
bool matmul(Call& call, const TypedOp& op) {
  const Gemm gemm = gemm_of(op);
  if (gemm.b.dtype() != DType::kF32) return false;
  if (!call.dry()) multiply(gemm);
  return true;
}

bool matmul_by_dots(Call& call, const Matmul& op) {
  if (!call.dry()) dot_matmul(op);
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu, {variant("cpu", matmul<Matmul>, {"bias", "accumulate"}),
                              variant("dot", matmul_by_dots, {"bias", "accumulate"}),
                              variant("cpu", matmul<MatmulInputGrad>, {"accumulate"}),
                              variant("cpu", matmul<MatmulWeightGrad>, {"accumulate"})});
});

}  // namespace

void multiply(const Gemm& gemm) {
  for (int64_t batch = 0; batch < gemm.batches; ++batch) multiply_one(gemm, batch);
}

}  // namespace kiln::cpu
