#include "data/packing.h"

#include <algorithm>
#include <map>

#include "core/check.h"
#include "core/random.h"

namespace kiln {
namespace {

/// The examples that have no row yet, by the positions that they take.
class LengthPool {
 public:
  void add(int64_t length, int64_t example) { by_length_[length].push_back(example); }
  [[nodiscard]] bool empty() const { return by_length_.empty(); }

  /// 0 if none fits. One example of the length `taken` does not count.
  [[nodiscard]] int64_t longest_within(int64_t room, int64_t taken = 0) const {
    for (auto at = by_length_.upper_bound(room); at != by_length_.begin();) {
      --at;
      if (at->first != taken || at->second.size() > 1) return at->first;
    }
    return 0;
  }

  /// The longest that fits, as in best-fit decreasing. But if that would leave a gap that nothing
  /// fills, and two shorter ones leave a smaller gap, it is the first of those.
  [[nodiscard]] int64_t best_for(int64_t room) const {
    const int64_t longest = longest_within(room);
    if (longest == 0) return 0;
    const int64_t first = longest_within(room - by_length_.begin()->first);
    return first + longest_within(room - first, first) > longest ? first : longest;
  }

  int64_t take(int64_t length) {
    const auto at = by_length_.find(length);
    const int64_t example = at->second.back();
    at->second.pop_back();
    if (at->second.empty()) by_length_.erase(at);
    return example;
  }

 private:
  std::map<int64_t, std::vector<int64_t>> by_length_;
};

}  // namespace

Packing::Packing(const Examples& examples, int64_t seq, uint64_t seed, int64_t epoch)
    : examples_(&examples), seq_(seq) {
  // The lengths alone decide the rows' shapes, so each epoch has as many. Chance decides which
  // example of a length fills each place, and the order of the rows.
  const Random random(seed, Purpose::kShuffle, epoch);
  LengthPool pool;
  const int64_t units = examples.size() / examples.unit();
  for (int64_t i = 0; i < units; ++i) {
    const int64_t example = examples.unit() * permuted(i, units, random.fork(0));
    const int64_t length = examples.positions_from(example);
    if (length > seq) fail("an example takes {} positions, and a row has {}", length, seq);
    pool.add(length, example);
  }
  std::vector<int64_t> packed;
  std::vector<int64_t> starts{0};
  while (!pool.empty()) {
    int64_t room = seq;
    for (int64_t length = pool.longest_within(seq); length > 0; length = pool.best_for(room)) {
      packed.push_back(pool.take(length));
      if (examples.are_preferences) packed.push_back(packed.back() + 1);
      room -= length;
    }
    starts.push_back(std::ssize(packed));
  }
  const int64_t count = std::ssize(starts) - 1;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t row = permuted(i, count, random.fork(1));
    order_.insert(order_.end(), packed.begin() + starts[row], packed.begin() + starts[row + 1]);
    row_starts_.push_back(std::ssize(order_));
  }
}

double Packing::fullness() const {
  return static_cast<double>(std::ssize(examples_->ids) - examples_->size()) /
         static_cast<double>(std::max<int64_t>(rows() * seq_, 1));
}

std::span<const int64_t> Packing::examples_in(int64_t row) const {
  if (row >= rows()) return {};
  return {order_.begin() + row_starts_[row], order_.begin() + row_starts_[row + 1]};
}

int64_t Packing::fill_row(int64_t row, std::span<int32_t> tokens, std::span<int32_t> targets,
                          std::span<int32_t> positions, std::span<uint8_t> scored) const {
  int64_t at = 0;
  int64_t count = 0;
  for (const int64_t example : examples_in(row)) {
    const std::span<const int32_t> ids = examples_->ids_of(example);
    const std::span<const uint8_t> mask = examples_->scored_of(example);
    for (int32_t i = 0; i + 1 < std::ssize(ids); ++i, ++at) {
      tokens[at] = ids[i];
      targets[at] = ids[i + 1];
      positions[at] = i;
      scored[at] = mask[i + 1];
      count += mask[i + 1];
    }
  }
  for (int32_t i = 0; at < seq_; ++i, ++at) {
    tokens[at] = targets[at] = 0;
    positions[at] = i;
    scored[at] = 0;
  }
  return count;
}

}  // namespace kiln
