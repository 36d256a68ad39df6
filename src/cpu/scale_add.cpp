#include "ops/scale_add.h"
#include "cpu/simd.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

void scale_add_piece(const ScaleAdd& op, int64_t first, int64_t count) {
  const auto* x = op.x.as<float>();
  const auto* addend = op.addend.as<float>();
  auto* y = op.y.as<float>();
  const float factor = op.factor * (op.multiplier ? *op.multiplier.as<float>() : 1);
  const float offset = op.offset;
#pragma omp simd
  for (int64_t i = first; i < first + count; ++i)
    y[i] = factor * x[i] + (addend != nullptr ? addend[i] : 0) + offset;
}

bool scale_add(Call& call, const ScaleAdd& op) {
  if (call.dry()) return true;
  for_simd_pieces(op.x.size(), kPiece,
                  [&](int64_t first, int64_t count) { scale_add_piece(op, first, count); });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu,
                 {variant("cpu", scale_add, {"addend", "factor", "offset", "multiplier"})});
});

}  // namespace
}  // namespace kiln::cpu
