#include <cmath>

#include "cpu/kernels.h"
#include "cpu/simd.h"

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

}  // namespace

bool fill_cache(Call& call, const FillCache& op) {
  if (call.dry()) return true;
  const int64_t c = op.qkv.cols() / 3;
  const int64_t seq = op.qkv.shape()[1];
  for_pieces(op.cache.shape()[0] * seq, 1, [&](int64_t token, int64_t) {
    const int64_t place = token / seq * op.cache.shape()[1] + token % seq;
    std::copy_n(op.qkv.as<float>() + token % op.qkv.rows() * 3 * c + c, 2 * c,
                op.cache.as<float>() + place * 2 * c);
  });
  return true;
}

bool decode_attention(Call& call, const DecodeAttention& op) {
  const int64_t capacity = op.cache.shape()[1];
  const Tensor scores = call.scratch({op.y.rows() * op.heads, capacity});
  if (call.dry()) return true;
  const int64_t c = op.y.cols();
  const int64_t size = c / op.heads;
  for_pieces(scores.rows(), 1, [&](int64_t index, int64_t) {
    const int64_t row = index / op.heads;
    const int64_t first = index % op.heads * size;
    const int64_t position = op.positions.as<int32_t>()[row];
    const float* qkv = op.qkv.as<float>() + row * 3 * c + first;
    float* cache = op.cache.as<float>() + row * capacity * 2 * c + first;
    std::copy_n(qkv + c, size, cache + position * 2 * c);
    std::copy_n(qkv + 2 * c, size, cache + position * 2 * c + c);
    attend({qkv, cache, position + 1, c, size}, scores.as<float>() + index * capacity,
           op.y.as<float>() + row * c + first);
  });
  return true;
}

}  // namespace kiln::cpu
