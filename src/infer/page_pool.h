#pragma once

#include <array>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <tuple>
#include <vector>
#include "core/numeric.h"

namespace kiln {

inline constexpr int64_t kPageTokens = 32;

/// Counts the sequences that use each page of the cache. A full page can be *remembered* with its
/// tokens, so that a later sequence that begins alike takes it as it is. A remembered page that no
/// one uses stays until its room is needed, and the one that has waited longest goes first.
class PagePool {
 public:
  using Pages = std::vector<int32_t>;

  /// A sequence's first `pages` pages, which are remembered. A page's keys and values depend on all
  /// the tokens before it, so it is found under the `id` of those, which is never given again.
  struct Prefix {
    int64_t pages = 0, id = 0;
  };

  /// `in_order` is for one sequence at a time, which then always has pages 0, 1, 2 and so on.
  explicit PagePool(int64_t pages, bool in_order = false);

  [[nodiscard]] int64_t pages_in_use() const { return std::ssize(pages_) - std::ssize(unused_); }

  /// Lengthens a sequence's list to `count` pages, or returns false and leaves it as it is.
  bool grow(Pages& pages, int64_t count);
  /// Exchanges the first `count` of `pages` for those of `other`.
  void share(const Pages& other, int64_t count, Pages& pages);
  /// Shortens the list to `kept` pages.
  void release(Pages& pages, int64_t kept = 0);

  /// Lengthens `prefix` by the full pages of `tokens`, which `pages` must hold.
  void remember(std::span<const int32_t> tokens, const Pages& pages, Prefix& prefix,
                std::string_view owner = {});
  /// Gives an empty list the pages that `tokens` start with, if they were remembered for this
  /// `owner`.
  [[nodiscard]] Prefix recall(std::span<const int32_t> tokens, Pages& pages,
                              std::string_view owner = {});

  /// The first `count` pages of a list that `recall` has just filled.
  [[nodiscard]] Prefix prefix_of(const Pages& pages, int64_t count) const {
    return {count, count > 0 ? pages_[pages[count - 1]].id : 0};
  }

 private:
  /// The id of the prefix before a page, its tokens, and for a first page its owner.
  using Key = std::tuple<int64_t, std::array<int32_t, kPageTokens>, std::string>;
  struct Page {
    int32_t users = 0;
    int64_t released = 0;  ///< When its last user left, if it is remembered, and otherwise 0.
    std::optional<Key> key{};
    int64_t id = 0;  ///< Of the prefix that ends with it.
  };

  static Key key_after(const Prefix& prefix, std::span<const int32_t> tokens,
                       std::string_view owner);
  void use(int32_t page);
  void release(int32_t page);

  bool in_order_;
  std::vector<Page> pages_;
  std::set<std::pair<int64_t, int32_t>> unused_;  ///< By `released`.
  std::map<Key, int32_t> remembered_;
  int64_t clock_ = 0;
};

}  // namespace kiln
