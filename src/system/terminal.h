#pragma once

#include <string>
#include <string_view>

namespace kiln {

/// Text that a terminal only shows. Control codes, other than tab and the end of a line, and the
/// marks that turn the direction of text are spelled as in JSON: \u001b. Bytes that are not UTF-8
/// become U+FFFD.
[[nodiscard]] std::string with_controls_escaped(std::string_view text);

}  // namespace kiln
