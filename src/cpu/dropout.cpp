#include "ops/dropout.h"
#include "cpu/simd.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

void mask_piece(const float* x, float* y, DropoutMask mask, int64_t first, int64_t count) {
#pragma omp simd
  for (int64_t i = first; i < first + count; ++i) y[i] = x[i] * mask.factor(i);
}

bool dropout(Call& call, const Dropout& op) {
  if (call.dry()) return true;
  const DropoutMask mask = op.dropout.mask();
  for_simd_pieces(op.x.size(), kPiece, [&](int64_t first, int64_t count) {
    mask_piece(op.x.as<float>(), op.y.as<float>(), mask, first, count);
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu, {variant("cpu", dropout, {"dropout"})});
});

}  // namespace
}  // namespace kiln::cpu
