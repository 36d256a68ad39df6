#pragma once

#include <charconv>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace kiln {

/// The decimal number that all of `text` spells, if it does and T can hold it.
template <class T>
[[nodiscard]] std::optional<T> parse_exactly(std::string_view text) {
  T value{};
  const char* last = std::to_address(text.end());
  const auto [end, error] = std::from_chars(std::to_address(text.begin()), last, value);
  return error == std::errc() && end == last ? std::optional(value) : std::nullopt;
}

[[nodiscard]] inline std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

/// Takes the first line off `text`, and returns it without its newline.
[[nodiscard]] inline std::string_view take_line(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(line.size() < text.size() ? line.size() + 1 : line.size());
  return line;
}

}  // namespace kiln
