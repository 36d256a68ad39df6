#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "core/check.h"

namespace kiln {

/// For writing: it keeps keys in the order that they were given.
using Json = nlohmann::ordered_json;
/// For reading: an ordered object would take quadratic time to parse.
using ParsedJson = nlohmann::json;

/// Rejects text that is not one JSON object, under the name `source`.
[[nodiscard]] ParsedJson parse_json_object(std::string_view text, const std::string& source);
[[noreturn]] void reject_json(const std::string& source, const ParsedJson::exception& error);

/// Parses a JSON object and hands it to `read`. Any fault in its syntax, or in the fields that
/// `read` asks for, becomes an InputError that names `source`.
template <class Read>
auto read_json_object(std::string_view text, const std::string& source, const Read& read) {
  const ParsedJson json = parse_json_object(text, source);
  try {
    return read(json);
  } catch (const ParsedJson::exception& error) {
    reject_json(source, error);
  }
}

/// A field that is a whole number from `low` to `high`. The library's own conversions would round
/// and wrap.
[[nodiscard]] std::int64_t whole_number(const ParsedJson& value, std::int64_t low,
                                        std::int64_t high, const std::string& source,
                                        std::string_view field);

/// One line. Bytes that are not UTF-8 become U+FFFD.
[[nodiscard]] std::string to_line(const Json& json);
/// The same on indented lines, with a closing newline.
[[nodiscard]] std::string to_lines(const Json& json);
/// Short enough for a message.
[[nodiscard]] std::string excerpt(const ParsedJson& json);

}  // namespace kiln
