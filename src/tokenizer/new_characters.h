#pragma once

#include <string_view>

namespace kiln {

/// Unicode 15 and 16 added letters and numbers that `tokenizers` knows and PCRE2 10.42 does not.
/// For one of those, this returns an older character of the same class and length in UTF-8, which a
/// pattern can be matched against in its place. For any other it returns nothing.
[[nodiscard]] std::string_view older_stand_in(char32_t code);

}  // namespace kiln
