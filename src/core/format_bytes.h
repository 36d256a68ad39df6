#pragma once

#include <cstdint>
#include <string>

namespace kiln {

/// Formats a size as "1.50 GiB", "320 MiB" and so on.
[[nodiscard]] std::string format_bytes(std::int64_t bytes);

}  // namespace kiln
