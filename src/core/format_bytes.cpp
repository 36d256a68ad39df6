#include "core/format_bytes.h"

#include <fmt/core.h>

namespace kiln {

std::string format_bytes(std::int64_t bytes) {
  const double mib = static_cast<double>(bytes) / (1 << 20);
  if (mib >= 1024) return fmt::format("{:.2f} GiB", mib / 1024);
  if (mib >= 1) return fmt::format("{:.0f} MiB", mib);
  return fmt::format("{} bytes", bytes);
}

}  // namespace kiln
