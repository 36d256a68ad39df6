#pragma once

#include <vector>

#include "system/file.h"

namespace kiln::report {

/// One HTML page on these run directories. It has no script, and loads nothing.
[[nodiscard]] std::string page(const std::vector<Path>& runs);

/// Whether `page` made this file, so that a new one may replace it.
[[nodiscard]] bool is_page(const Path& path);

}  // namespace kiln::report
