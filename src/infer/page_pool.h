#pragma once

#include <numeric>
#include <vector>

#include "core/numeric.h"

namespace kiln {

/// Counts the sequences that use each page of the cache. A sequence that is alone gets pages 0, 1,
/// 2 and so on.
class PagePool {
 public:
  using Pages = std::vector<int32_t>;

  explicit PagePool(int64_t pages) : free_(pages), users_(pages) {
    std::iota(free_.rbegin(), free_.rend(), 0);
  }

  [[nodiscard]] int64_t pages_in_use() const { return std::ssize(users_) - std::ssize(free_); }

  /// Lengthens a sequence's list to `count` pages, or returns false and leaves it as it is.
  bool grow(Pages& pages, int64_t count) {
    if (count - std::ssize(pages) > std::ssize(free_)) return false;
    for (; std::ssize(pages) < count; free_.pop_back())
      users_[pages.emplace_back(free_.back())] = 1;
    return true;
  }

  /// Exchanges the first `count` of `pages` for those of `other`.
  void share(const Pages& other, int64_t count, Pages& pages) {
    for (int64_t i = 0; i < count; ++i) {
      ++users_[other[i]];
      release(pages[i]);
      pages[i] = other[i];
    }
  }

  void release(Pages& pages) {
    for (; !pages.empty(); pages.pop_back()) release(pages.back());
  }

 private:
  void release(int32_t page) {
    if (--users_[page] == 0) free_.push_back(page);
  }

  Pages free_;
  std::vector<int32_t> users_;
};

}  // namespace kiln
