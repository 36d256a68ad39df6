#include "infer/page_pool.h"
#include <algorithm>
#include <utility>

namespace kiln {

PagePool::PagePool(int64_t pages, bool in_order) : in_order_(in_order), pages_(pages) {
  for (int32_t page = 0; page < pages; ++page) unused_.emplace_hint(unused_.end(), 0, page);
}

void PagePool::use(int32_t page) {
  if (pages_[page].users++ == 0) unused_.erase({pages_[page].released, page});
}

void PagePool::release(int32_t page) {
  Page& own = pages_[page];
  if (--own.users > 0) return;
  own.released = own.key ? ++clock_ : 0;
  unused_.emplace(own.released, page);
}

bool PagePool::grow(Pages& pages, int64_t count) {
  if (count - std::ssize(pages) > std::ssize(unused_)) return false;
  while (std::ssize(pages) < count) {
    const int32_t page = in_order_ ? static_cast<int32_t>(pages.size()) : unused_.begin()->second;
    use(pages.emplace_back(page));
    std::optional<Key>& key = pages_[page].key;
    if (key) remembered_.erase(*key);
    key.reset();
  }
  return true;
}

void PagePool::share(const Pages& other, int64_t count, Pages& pages) {
  for (int64_t i = 0; i < count; ++i) {
    use(other[i]);
    release(std::exchange(pages[i], other[i]));
  }
}

void PagePool::release(Pages& pages, int64_t kept) {
  // The last page goes first, since it is of no use without those before it.
  for (; std::ssize(pages) > kept; pages.pop_back()) release(pages.back());
}

PagePool::Key PagePool::key_after(const Prefix& prefix, std::span<const int32_t> tokens,
                                  std::string_view owner) {
  std::array<int32_t, kPageTokens> own{};
  std::ranges::copy(tokens.subspan(prefix.pages * kPageTokens, kPageTokens), own.begin());
  return {prefix.id, own, std::string(prefix.pages == 0 ? owner : "")};
}

void PagePool::remember(std::span<const int32_t> tokens, const Pages& pages, Prefix& prefix,
                        std::string_view owner) {
  for (; prefix.pages < std::ssize(tokens) / kPageTokens; ++prefix.pages) {
    int32_t page = pages[prefix.pages];
    if (!pages_[page].key) {
      // Two sequences may have read the same tokens side by side. Then the first one's page counts.
      const auto [entry, is_new] = remembered_.try_emplace(key_after(prefix, tokens, owner), page);
      page = entry->second;
      if (is_new) {
        pages_[page].key = entry->first;
        pages_[page].id = ++clock_;
      }
    }
    prefix.id = pages_[page].id;
  }
}

PagePool::Prefix PagePool::recall(std::span<const int32_t> tokens, Pages& pages,
                                  std::string_view owner) {
  Prefix prefix;
  for (; prefix.pages < std::ssize(tokens) / kPageTokens; ++prefix.pages) {
    const auto found = remembered_.find(key_after(prefix, tokens, owner));
    if (found == remembered_.end()) break;
    use(pages.emplace_back(found->second));
    prefix.id = pages_[found->second].id;
  }
  return prefix;
}

}  // namespace kiln
