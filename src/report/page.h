#pragma once

#include <vector>

#include "system/file.h"

namespace kiln::report {

/// Returns one HTML page about these run directories. It has no script, and loads nothing.
[[nodiscard]] std::string page(const std::vector<Path>& runs);

/// Says whether `page` made this file, so that a new one may replace it.
[[nodiscard]] bool is_page(const Path& path);

}  // namespace kiln::report
