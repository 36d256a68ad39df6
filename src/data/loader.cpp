#include "data/loader.h"

#include <cmath>
#include <utility>

#include "core/check.h"
#include "core/host_tensor.h"
#include "core/random.h"

namespace kiln {

Loader::Loader(const std::vector<WeightedStream>& streams, int64_t rows_per_step, int64_t seq,
               uint64_t seed, std::optional<Span> own)
    : seq_(seq),
      seed_(seed),
      own_(own.value_or(Span{0, rows_per_step})),
      current_(host_tensor({2, rows_per_step, seq}, DType::kI32)),
      next_(host_tensor(current_.shape(), DType::kI32)) {
  constexpr double kWhole = 1 << 30;
  double sum = 0;
  for (const WeightedStream& stream : streams) sum += stream.weight;
  for (const auto& [tokens, weight] : streams) {
    if (weight == 0) continue;
    if (tokens.size() <= seq) {
      reject("--data has {} tokens to train on, and one row of --seq {} needs {}", tokens.size(),
             seq, seq + 1);
    }
    sources_.push_back({tokens, (tokens.size() - 1) / seq, std::llround(weight / sum * kWhole)});
    total_weight_ += sources_.back().weight;
  }
  if (sources_.empty()) reject("--weights are all 0");
}

std::pair<std::size_t, int64_t> Loader::turn_of(int64_t row) const {
  // Of the first n rows, the first source gets floor(n × its share). The other sources divide the
  // rest in the same way. The last has a share of 1, which ends the loop.
  int64_t remaining = total_weight_;
  for (std::size_t source = 0;; ++source) {
    const int64_t weight = sources_[source].weight;
    const auto among_first = [&](int64_t n) {
      return n / remaining * weight + n % remaining * weight / remaining;
    };
    if (among_first(row + 1) > among_first(row)) return {source, among_first(row)};
    row -= among_first(row);
    remaining -= weight;
  }
}

void Loader::read(int64_t step, const Tensor& into) const {
  const int64_t rows = into.shape()[1];
  const std::span<int32_t> all = elements<int32_t>(into);
  std::vector<int32_t> window(seq_ + 1);
  for (int64_t row = own_.first; row < own_.first + own_.count; ++row) {
    const auto [index, dealt] = turn_of(step * rows + row);
    const Source& source = sources_[index];
    const Random order(seed_, Purpose::kShuffle, dealt / source.windows, index);
    source.tokens.read(permuted(dealt % source.windows, source.windows, order) * seq_, window);
    std::copy_n(window.begin(), seq_, &all[row * seq_]);
    std::copy_n(window.begin() + 1, seq_, &all[(rows + row) * seq_]);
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
