#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kiln {

/// Returns "; did you mean NAME?" for the name that `typed` is likeliest to stand for, or "" if
/// none is close.
[[nodiscard]] std::string suggestion_for(std::string_view typed,
                                         const std::vector<std::string>& names);

}  // namespace kiln
