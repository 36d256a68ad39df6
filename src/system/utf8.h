#pragma once

#include <string>
#include <string_view>

namespace kiln {

inline constexpr std::string_view kUtf8Mark = "\xef\xbb\xbf";

/// The character that a text starts with.
struct Character {
  char32_t code;       ///< U+FFFD if it is not valid.
  std::size_t length;  ///< If it is not valid: the bytes that could still have begun a character.
  bool valid;
};

/// `text` must not be empty.
[[nodiscard]] Character first_character(std::string_view text);
[[nodiscard]] bool is_continuation(char byte);
/// The last character's bytes, or the last byte if it is not UTF-8. `text` must not be empty.
[[nodiscard]] std::string_view last_character(std::string_view text);
[[nodiscard]] std::string utf8_of(char32_t code);
/// The length of the longest start of `text` that is ASCII.
[[nodiscard]] std::size_t ascii_length(std::string_view text);
/// The length of the longest start of `text` that is valid UTF-8.
[[nodiscard]] std::size_t utf8_length(std::string_view text);
/// Rejects text that is not UTF-8. `what` names it in the message.
void require_utf8(std::string_view text, std::string_view what);
/// As `utf8_length`, but it also stops at a NUL.
[[nodiscard]] std::size_t text_length(std::string_view text);

/// Turns bytes, as they arrive, into whole characters. What is not UTF-8 becomes U+FFFD.
class Utf8Stream {
 public:
  /// Holds back the start of a character whose end has not come.
  [[nodiscard]] std::string push(std::string_view bytes);
  [[nodiscard]] std::string finish();

 private:
  std::string held_;
};

/// All of `bytes` through a Utf8Stream.
[[nodiscard]] std::string repaired_utf8(std::string_view bytes);

}  // namespace kiln
