#include "cpu/rope.h"
#include <cmath>
#include "cpu/simd.h"
#include "ops/rope.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

bool rope(Call& call, const Rope& op) {
  if (call.dry()) return true;
  const AttentionShape& s = op.shape;
  const Rotation rotation{op.positions, op.frequencies, op.factor};
  for_pieces(op.qkv.rows(), 1, [&](int64_t token, int64_t) {
    const TokenRotation at(rotation, token, op.qkv.shape()[1], op.inverse);
    for (int64_t head = 0; head < s.heads + s.kv_heads; ++head)
      at.turn(op.qkv.as<float>() + token * s.qkv_width() + head * s.head_size);
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kCpu,
      {variant("cpu", rope,
               {"heads", "kv_heads", "head_size", "positions", "factor", "inverse", "unturned"})});
});

}  // namespace

TokenRotation::TokenRotation(const Rotation& rope, int64_t token, int64_t seq, bool inverse)
    : cosines_(rope.frequencies.size()), sines_(cosines_.size()) {
  const auto position =
      static_cast<float>(rope.positions ? rope.positions.as<int32_t>()[token] : token % seq);
  const auto* frequencies = rope.frequencies.as<float>();
  for (std::size_t i = 0; i < cosines_.size(); ++i) {
    const float angle = position * frequencies[i];
    cosines_[i] = rope.factor * std::cos(angle);
    sines_[i] = (inverse ? -rope.factor : rope.factor) * std::sin(angle);
  }
}

void TokenRotation::turn(float* head) const {
  float* second = head + cosines_.size();
  for (std::size_t i = 0; i < cosines_.size(); ++i) {
    const float a = head[i];
    const float b = second[i];
    head[i] = a * cosines_[i] - b * sines_[i];
    second[i] = b * cosines_[i] + a * sines_[i];
  }
}

}  // namespace kiln::cpu
