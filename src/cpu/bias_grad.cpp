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
  for_pieces(cols, kColumnPiece, [&](int64_t first, int64_t count) {
    if (!op.accumulate) std::fill_n(dbias + first, count, 0.0F);
    for (int64_t row = 0; row < rows; ++row) add_to(dbias + first, dy + row * cols + first, count);
  });
}

}  // namespace kiln::cpu
