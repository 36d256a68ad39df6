#pragma once

#include <string>
#include <string_view>

namespace kiln::report {

/// Any bytes, as text for an element or a quoted attribute.
[[nodiscard]] std::string html_text(std::string_view bytes);

/// The CSS class that gives a run its colour.
[[nodiscard]] std::string colour_class(std::size_t run);

}  // namespace kiln::report
