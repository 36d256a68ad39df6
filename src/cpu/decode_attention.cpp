#include <cmath>

#include "cpu/simd.h"
#include "ops/decode.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

/// One head's part of a row. A token's key and value are `channels` apart.
struct Head {
  const float *query, *cache;
  int64_t keys, channels, size;
};

KILN_SIMD void attend(const Head& head, float* scores, float* y) {
  const float scale = 1 / std::sqrt(static_cast<float>(head.size));
  for (int64_t t = 0; t < head.keys; ++t) {
    scores[t] = scale * dot(head.query, head.cache + 2 * t * head.channels, head.size);
  }
  exp_in_place(scores, head.keys, log_sum_exp(scores, head.keys), 1);
  std::fill_n(y, head.size, 0.0F);
  for (int64_t t = 0; t < head.keys; ++t) {
    const float* value = head.cache + (2 * t + 1) * head.channels;
#pragma omp simd
    for (int64_t i = 0; i < head.size; ++i) y[i] += scores[t] * value[i];
  }
}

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
  const AttentionShape& s = op.shape;
  const int64_t capacity = op.cache.shape()[1];
  const Tensor scores = call.scratch({op.y.rows() * s.heads, capacity});
  if (call.dry()) return true;
  const auto* positions = op.positions.as<int32_t>();
  const auto qkv_of = [&](int64_t row) { return op.qkv.as<float>() + row * s.qkv_width(); };
  const auto cached = [&](int64_t row, int64_t t) {
    return op.cache.as<float>() + (row * capacity + t) * op.cache.cols();
  };
  for (int64_t row = 0; row < op.y.rows(); ++row)
    std::copy_n(qkv_of(row) + s.query_width(), op.cache.cols(), cached(row, positions[row]));
  for_pieces(scores.rows(), 1, [&](int64_t index, int64_t) {
    const int64_t row = index / s.heads;
    const int64_t head = index % s.heads;
    const int64_t first = s.first_key(positions[row]);
    attend({qkv_of(row) + s.query_column(head), cached(row, first) + head / s.group() * s.head_size,
            positions[row] + 1 - first, s.kv_width(), s.head_size},
           scores.as<float>() + index * capacity, op.y.as<float>() + index * s.head_size);
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu,
                 {variant("cpu", fill_cache),
                  variant("cpu", decode_attention, {"heads", "kv_heads", "head_size", "window"})});
});

}  // namespace
}  // namespace kiln::cpu
