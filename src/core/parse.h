#pragma once

#include <charconv>
#include <memory>
#include <optional>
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

}  // namespace kiln
