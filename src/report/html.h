#pragma once

#include <string>
#include <string_view>

namespace kiln::report {

/// Escapes any bytes for use as an element's text or in a quoted attribute.
[[nodiscard]] std::string html_text(std::string_view bytes);

/// Returns the CSS class that gives a run its colour.
[[nodiscard]] std::string colour_class(std::size_t run);

}  // namespace kiln::report
