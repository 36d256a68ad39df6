#include "data/notices.h"

#include <fmt/core.h>

#include "system/log.h"

namespace kiln {

void Notices::add(const std::string& kind, const std::string& text, int64_t count) {
  const std::scoped_lock lock(mutex_);
  if (!counts_.contains(kind)) print(text);
  counts_[kind] += count;
}

void Notices::print(const std::string& text) {
  const std::scoped_lock lock(mutex_);
  notice_once(text);
  printed_.push_back(text);
}

void Notices::print_totals() {
  for (const auto& [kind, count] : counts_) {
    if (count > 1) print(fmt::format("in all, {} {}", count, kind));
  }
  counts_.clear();
}

}  // namespace kiln
