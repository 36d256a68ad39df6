#include "ops/norm_add.h"
#include "cpu/layernorm.h"
#include "cpu/simd.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

bool norm_add(Call& call, const NormAdd& op) {
  if (call.dry()) return true;
  apply_layernorm({.x = op.x,
                   .weight = op.weight,
                   .y = op.y,
                   .rstd = op.rstd,
                   .epsilon = op.epsilon,
                   .rms = true});
  const float multiplier = op.multiplier ? *op.multiplier.as<float>() : 1;
  const auto* skip = op.skip.as<float>();
  auto* y = op.y.as<float>();
  for_simd_pieces(op.y.size(), kPiece, [&](int64_t first, int64_t count) {
    for (int64_t i = first; i < first + count; ++i) y[i] = (skip[i] + y[i]) * multiplier;
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu, {variant("cpu", norm_add, {"multiplier", "epsilon"})});
});

}  // namespace
}  // namespace kiln::cpu
