#include "data/loader.h"

#include <utility>

#include "core/check.h"
#include "core/host_tensor.h"
#include "core/random.h"

namespace kiln {

Loader::Loader(TokenStream stream, int64_t rows_per_step, int64_t seq, uint64_t seed,
               std::optional<Span> own)
    : stream_(std::move(stream)),
      seq_(seq),
      windows_((stream_.size() - 1) / seq),
      seed_(seed),
      own_(own.value_or(Span{0, rows_per_step})),
      current_(host_tensor({2, rows_per_step, seq}, DType::kI32)),
      next_(host_tensor(current_.shape(), DType::kI32)) {
  if (windows_ < 1) {
    reject("--data has {} tokens to train on, and one row of --seq {} needs {}", stream_.size(),
           seq, seq + 1);
  }
}

void Loader::read(int64_t step, const Tensor& into) const {
  const int64_t rows = into.shape()[1];
  const std::span<int32_t> all = elements<int32_t>(into);
  for (int64_t row = own_.first; row < own_.first + own_.count; ++row) {
    const int64_t dealt = step * rows + row;
    const Random order(seed_, Purpose::kShuffle, dealt / windows_);
    const int64_t first = permuted(dealt % windows_, windows_, order) * seq_;
    stream_.read(first, all.subspan(row * seq_, seq_));
    stream_.read(first + 1, all.subspan((rows + row) * seq_, seq_));
  }
}

Tensor Loader::rows(int64_t step) {
  if (reading_.valid() && next_step_ == step) {
    reading_.get();
    std::swap(current_, next_);
  } else {
    reading_ = {};
    read(step, current_);
  }
  next_step_ = step + 1;
  reading_ = std::async(std::launch::async, [this] { read(next_step_, next_); });
  return current_;
}

}  // namespace kiln
