#include "ops/memory.h"

#include <algorithm>
#include <utility>

#include "core/check.h"
#include "core/host_tensor.h"

namespace kiln {

Arena::Arena() : Arena(Tensor(same_bits<void*>(kAlignment), {int64_t{1} << 60}, DType::kU8)) {}

Arena::Arena(Tensor buffer) : ledger_(std::make_shared<Ledger>()) {
  ledger_->buffer = std::move(buffer);
}

Tensor Arena::allocate(const Shape& shape, DType dtype) {
  const int64_t bytes = round_up(shape.size() * size_of(dtype), kAlignment);
  int64_t offset = 0;
  for (const auto& [start, end] : ledger_->in_use) {
    if (start - offset >= bytes) break;
    offset = end;
  }
  if (offset + bytes > ledger_->buffer.bytes()) {
    fail("a {} tensor {} does not fit the planned {} bytes", to_string(dtype), to_string(shape),
         ledger_->buffer.bytes());
  }
  ledger_->in_use.emplace(offset, offset + bytes);
  peak_ = std::max(peak_, offset + bytes);
  void* data = ledger_->buffer.view(offset, shape, dtype).data();
  return {data, shape, dtype, {data, [ledger = ledger_, offset](void*) {
                                 ledger->in_use.erase(offset);
                               }}};
}

}  // namespace kiln
