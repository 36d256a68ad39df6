#include "ops/paged_attention.h"

#include "cpu/cached_attention.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

bool paged_attention(Call& call, const PagedAttention& op) {
  if (call.dry()) return true;
  const int64_t page_size = op.cache.shape()[1];
  const int64_t pages = op.page_tables.cols();
  const int64_t width = op.cache.cols();
  const auto* tables = op.page_tables.as<int32_t>();
  auto* cache = op.cache.as<float>();
  const auto cached = [=](int64_t row, int64_t position) {
    const int64_t page = tables[row * pages + position / page_size];
    return cache + (page * page_size + position % page_size) * width;
  };
  cached_attention(op.shape, op.qkv, op.positions, cached, op.sinks, op.y);
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu, {variant("cpu", paged_attention,
                                      {"heads", "kv_heads", "head_size", "window", "sinks"})});
});

}  // namespace

}  // namespace kiln::cpu
