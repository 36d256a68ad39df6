#pragma once

#include <optional>

namespace kiln {

/// Returns how many cores' worth of time this process's control groups allow it, rounded up, or
/// nothing if they set no limit. A container with such a quota still sees all of the host's cores.
[[nodiscard]] std::optional<int> cpu_quota();

}  // namespace kiln
