#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace kiln::jinja {

struct Token {
  enum class Type : uint8_t { kText, kName, kString, kNumber, kSymbol, kEnd };

  Type type;
  std::string text;  ///< The delimiters of tags, such as "{%" and "}}", are symbols.
  int line;
};

/// Takes off white space as `trim_blocks` and `lstrip_blocks` do. The last token is kEnd.
[[nodiscard]] std::vector<Token> tokenize(std::string_view source);

}  // namespace kiln::jinja
