#pragma once

#include <cstdint>
#include <string>

namespace kiln {

/// Prints a notice on stderr, unless this process has printed the same one already.
void notice_once(const std::string& text);

/// "1.50 GiB", "320 MiB" and so on.
[[nodiscard]] std::string format_bytes(std::int64_t bytes);

}  // namespace kiln
