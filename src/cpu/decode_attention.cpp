#include "cpu/cached_attention.h"
#include "cpu/simd.h"
#include "ops/decode.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

bool fill_cache(Call& call, const FillCache& op) {
  if (call.dry()) return true;
  const int64_t width = op.cache.cols();
  const int64_t seq = op.qkv.shape()[1];
  for_pieces(op.cache.shape()[0] * seq, 1, [&](int64_t token, int64_t) {
    const int64_t place = token / seq * op.cache.shape()[1] + token % seq;
    std::copy_n(op.qkv.as<float>() + (token % op.qkv.rows() + 1) * op.qkv.cols() - width, width,
                op.cache.as<float>() + place * width);
  });
  return true;
}

bool decode_attention(Call& call, const DecodeAttention& op) {
  if (call.dry()) return true;
  const int64_t capacity = op.cache.shape()[1];
  const int64_t width = op.cache.cols();
  auto* cache = op.cache.as<float>();
  const auto cached = [=](int64_t row, int64_t position) {
    return cache + (row * capacity + position) * width;
  };
  cached_attention(op.shape, op.qkv, op.positions, cached, op.sinks, op.y);
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu, {variant("cpu", fill_cache),
                              variant("cpu", decode_attention,
                                      {"heads", "kv_heads", "head_size", "window", "sinks"})});
});

}  // namespace
}  // namespace kiln::cpu
