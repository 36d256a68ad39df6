#include "ops/paged_attention.h"

#include <cstring>
#include <map>
#include "core/fp8.h"
#include "core/host_tensor.h"
#include "cpu/cached_attention.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

void attend(const PagedAttention& op) {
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
}

Tensor copy_of(const Tensor& tensor) {
  Tensor copy = host_tensor(tensor.shape(), tensor.dtype());
  std::memcpy(copy.data(), tensor.data(), tensor.bytes());
  return copy;
}

/// Stores the rows' keys and values, and attends to an fp32 copy of the pages that the rows see.
void attend_through_fp8(PagedAttention op) {
  constexpr Fp8Format kFormat = Fp8Format::of(DType::kE4M3);
  const Tensor pages = op.cache;
  const int64_t page_size = pages.shape()[1];
  const int64_t width = pages.cols();
  op.qkv = copy_of(op.qkv);
  op.page_tables = copy_of(op.page_tables);
  std::map<int32_t, int32_t> copies;
  for (int64_t row = 0; row < op.y.rows(); ++row) {
    const int64_t position = op.positions.as<int32_t>()[row];
    int32_t* table = op.page_tables.as<int32_t>() + row * op.page_tables.cols();
    uint8_t* codes = pages.as<uint8_t>() +
                     (table[position / page_size] * page_size + position % page_size) * width;
    for (float& value : elements<float>(op.qkv).subspan((row + 1) * op.qkv.cols() - width, width))
      value = kFormat.decode(*codes++ = kFormat.encode(value));
    for (int64_t i = op.shape.first_key(position) / page_size; i <= position / page_size; ++i)
      table[i] = copies.try_emplace(table[i], copies.size()).first->second;
  }
  std::array<float, 256> values{};
  for (std::size_t code = 0; code < values.size(); ++code)
    values.at(code) = kFormat.decode(static_cast<uint8_t>(code));
  op.cache = host_tensor(pages.shape().with(0, std::ssize(copies)));
  for (const auto& [page, copy] : copies)
    std::ranges::transform(elements<uint8_t>(pages.slice(page, 1)),
                           op.cache.slice(copy, 1).as<float>(),
                           [&](uint8_t code) { return values.at(code); });
  attend(op);
}

bool paged_attention(Call& call, const PagedAttention& op) {
  if (!call.dry()) is_fp8(op.cache.dtype()) ? attend_through_fp8(op) : attend(op);
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu, {variant("cpu", paged_attention,
                                      {"heads", "kv_heads", "head_size", "window", "sinks"})});
});

}  // namespace

}  // namespace kiln::cpu
