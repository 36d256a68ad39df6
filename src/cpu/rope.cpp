#include "ops/rope.h"

#include <cmath>

#include "cpu/simd.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

void rotate_token(const Rope& op, int64_t token) {
  const AttentionShape& s = op.shape;
  const int64_t half = op.pairs();
  const auto position = static_cast<float>(op.positions ? op.positions.as<int32_t>()[token]
                                                        : token % op.qkv.shape()[1]);
  const auto* frequencies = op.frequencies.as<float>();
  float* row = op.qkv.as<float>() + token * s.qkv_width();
  for (int64_t i = 0; i < half; ++i) {
    const float angle = position * frequencies[i];
    const float cosine = op.factor * std::cos(angle);
    const float sine = (op.inverse ? -op.factor : op.factor) * std::sin(angle);
    for (int64_t at = i; at < s.query_width() + s.kv_width(); at += s.head_size) {
      const float a = row[at];
      const float b = row[at + half];
      row[at] = a * cosine - b * sine;
      row[at + half] = b * cosine + a * sine;
    }
  }
}

bool rope(Call& call, const Rope& op) {
  if (call.dry()) return true;
  for_pieces(op.qkv.rows(), 1, [&](int64_t token, int64_t) { rotate_token(op, token); });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kCpu,
      {variant("cpu", rope,
               {"heads", "kv_heads", "head_size", "positions", "factor", "inverse", "unturned"})});
});

}  // namespace
}  // namespace kiln::cpu
