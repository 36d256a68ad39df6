#include "cpu/bias_grad.h"

#include "cpu/simd.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

bool bias_grad(Call& call, const BiasGrad& op) {
  if (!call.dry()) sum_columns(op);
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu, {variant("cpu", bias_grad, {"accumulate"})});
});

}  // namespace

void sum_columns(const BiasGrad& op) {
  if (!op.dbias) return;
  const auto* dy = op.dy.as<float>();
  auto* dbias = op.dbias.as<float>();
  const int64_t rows = op.dy.rows();
  const int64_t cols = op.dy.cols();
  for_simd_pieces(cols, kColumnPiece, [&](int64_t first, int64_t count) {
    // In fp32, a long sum of terms with one sign would err by many roundoffs.
    std::array<double, kColumnPiece> sums{};
    if (op.accumulate) std::copy_n(dbias + first, count, sums.begin());
    for (int64_t row = 0; row < rows; ++row) {
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) sums[i] += dy[row * cols + first + i];
    }
    std::copy_n(sums.begin(), count, dbias + first);
  });
}

}  // namespace kiln::cpu
