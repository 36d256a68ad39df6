#pragma once

// Values as text, spelled as Python spells them.

#include "tokenizer/jinja/value.h"

namespace kiln::jinja {

/// Appends Python's `str(value)`, which is empty for an undefined value.
void print(const Value& value, Text& out);
/// Returns what `print` would write, as a string.
[[nodiscard]] Value to_string(const Value& value);

/// The arguments of Python's `json.dumps`.
struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<std::string> indent{};
  std::string comma = ", ", colon = ": ";
};

[[nodiscard]] Text to_json(const Value& value, const JsonStyle& style = {});

/// The order that sorts these keys. Equal ones keep their order.
[[nodiscard]] std::vector<std::size_t> sorted_order(const std::vector<Value>& keys,
                                                    bool reverse = false);

}  // namespace kiln::jinja
