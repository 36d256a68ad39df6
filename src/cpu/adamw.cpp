#include "ops/adamw.h"
#include "cpu/simd.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

void update_piece(const AdamW& op, AdamWRule rule, int64_t first, int64_t count) {
  const auto* grad = op.grad.as<float>();
  const auto* decays = op.decays.as<uint8_t>();
  auto* m = op.m.as<float>();
  auto* v = op.v.as<float>();
  auto* master = op.master.as<float>();
  const float scale = rule.settings.gradient_scale(*op.norm.as<float>());
  for (int64_t granule = first; granule < first + count; granule += kParameterGranule) {
    const float decay = decays[granule / kParameterGranule] != 0 ? rule.shrink : 0;
#pragma omp simd
    for (int64_t i = granule; i < granule + kParameterGranule; ++i) {
      rule.update(grad[i] * scale, decay, m[i], v[i], master[i]);
    }
  }
  if (!op.rounded) return;
  auto* rounded = op.rounded.as<float>();
  for (int64_t i = first; i < first + count; ++i) {
    rounded[i] = from_bf16(to_bf16_stochastic(master[i], rule.rounding.bits16(op.first + i)));
  }
}

bool adamw(Call& call, const AdamW& op) {
  if (call.dry() || !std::isfinite(*op.norm.as<float>())) return true;
  const AdamWRule rule = AdamWRule::at(op.settings, *op.clock, op.rate_factor);
  for_simd_pieces(op.master.size(), kPiece,
                  [&](int64_t first, int64_t count) { update_piece(op, rule, first, count); });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kCpu,
      {variant("cpu", adamw, {"rounded", "settings", "clock", "rate_factor", "first", "whole"})});
});

}  // namespace
}  // namespace kiln::cpu
