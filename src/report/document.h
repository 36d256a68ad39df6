#pragma once

#include "system/file.h"

namespace kiln::report {

/// A whole HTML page in kiln's style, which has no script and loads nothing. Both parts are HTML.
[[nodiscard]] std::string document(const std::string& title, const std::string& body);

/// Says whether `document` made this file, so that a new one may replace it.
[[nodiscard]] bool is_page(const Path& path);

}  // namespace kiln::report
