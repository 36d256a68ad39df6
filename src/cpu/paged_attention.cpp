#include "ops/paged_attention.h"

#include <cmath>
#include <vector>

#include "cpu/simd.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

/// One sequence's part of the cache.
struct Pages {
  Pages(const PagedAttention& op, int64_t row)
      : cache(op.cache.as<float>()),
        table(op.page_tables.as<int32_t>() + row * op.page_tables.cols()),
        page_size(op.cache.shape()[1]),
        width(op.cache.cols()) {}

  [[nodiscard]] float* token(int64_t t) const {
    return cache + (table[t / page_size] * page_size + t % page_size) * width;
  }

  float* cache;
  const int32_t* table;
  int64_t page_size, width;
};

/// Each key is `size` values from one of the `keys` on, and its value lies `to_value` further.
KILN_SIMD void attend_to(const float* query, const std::vector<const float*>& keys,
                         int64_t to_value, int64_t size, float* y) {
  const float scale = 1 / std::sqrt(static_cast<float>(size));
  const int64_t count = std::ssize(keys);
  std::vector<float> scores(count);
  for (int64_t t = 0; t < count; ++t) scores[t] = scale * dot(query, keys[t], size);
  exp_in_place(scores.data(), count, log_sum_exp(scores.data(), count), 1);
  std::fill_n(y, size, 0.0F);
  for (int64_t t = 0; t < count; ++t) {
    const float* value = keys[t] + to_value;
    const float weight = scores[t];
#pragma omp simd
    for (int64_t i = 0; i < size; ++i) y[i] += weight * value[i];
  }
}

bool paged_attention(Call& call, const PagedAttention& op) {
  if (call.dry()) return true;
  const AttentionShape& s = op.shape;
  const auto* positions = op.positions.as<int32_t>();
  const auto qkv_of = [&](int64_t row) { return op.qkv.as<float>() + row * s.qkv_width(); };
  for (int64_t row = 0; row < op.y.rows(); ++row)
    std::copy_n(qkv_of(row) + s.query_width(), op.cache.cols(),
                Pages(op, row).token(positions[row]));
  for_pieces(op.y.rows() * s.kv_heads, 1, [&](int64_t index, int64_t) {
    // Rows vary fastest, so that each thread gets both early and late tokens of a prompt.
    const int64_t row = index % op.y.rows();
    const int64_t kv_head = index / op.y.rows();
    const Pages pages(op, row);
    std::vector<const float*> keys;
    for (int64_t t = s.first_key(positions[row]); t <= positions[row]; ++t)
      keys.push_back(pages.token(t) + kv_head * s.head_size);
    for (int64_t head = kv_head * s.group(); head < (kv_head + 1) * s.group(); ++head) {
      attend_to(qkv_of(row) + s.query_column(head), keys, s.kv_width(), s.head_size,
                op.y.as<float>() + row * s.query_width() + s.query_column(head));
    }
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu,
                 {variant("cpu", paged_attention, {"heads", "kv_heads", "head_size", "window"})});
});

}  // namespace

}  // namespace kiln::cpu
