#pragma once

// GPT-2 cuts text into words before it merges bytes, by this pattern:
//   's|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+
// It is matched by hand, on a table of kiln's own. A regex library would bring its own version of
// Unicode, and with it other ids on other machines.

#include <string_view>

namespace kiln {

/// The bytes of the word that `text`, which must not be empty, starts with. A byte that is not
/// UTF-8 counts as punctuation.
[[nodiscard]] std::size_t word_length(std::string_view text);

/// The last place, from `from` on, where `text` can be cut so that no word changes, whatever
/// follows it; 0 if there is none. With `only_at_spaces`, no run of visible characters is cut
/// either.
[[nodiscard]] std::size_t last_word_boundary(std::string_view text, std::size_t from,
                                             bool only_at_spaces);

}  // namespace kiln
