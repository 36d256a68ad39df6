#include "core/log.h"

#include <fmt/core.h>

#include <mutex>
#include <set>

namespace kiln {

void notice_once(const std::string& text) {
  static std::mutex mutex;
  static std::set<std::string> printed;
  const std::scoped_lock lock(mutex);
  if (printed.insert(text).second) fmt::print(stderr, "kiln: {}\n", text);
}

std::string format_bytes(std::int64_t bytes) {
  const double mib = static_cast<double>(bytes) / (1 << 20);
  if (mib >= 1024) return fmt::format("{:.2f} GiB", mib / 1024);
  if (mib >= 1) return fmt::format("{:.0f} MiB", mib);
  return fmt::format("{} bytes", bytes);
}

}  // namespace kiln
