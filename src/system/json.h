#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "core/check.h"

namespace kiln {

/// The type for writing JSON. It keeps keys in the order that they were given.
using Json = nlohmann::ordered_json;
/// The type for reading JSON. An ordered object would take quadratic time to parse.
using ParsedJson = nlohmann::json;

/// Follows JSON text a byte at a time, to tell its syntax from the contents of its strings.
class JsonScanner {
 public:
  /// Takes the next byte. Returns false if it belongs to a string, whose quotation marks count too.
  bool is_syntax(char byte) {
    const bool is_mark = byte == '"' && !is_escaped_;
    is_escaped_ = in_string_ && !is_escaped_ && byte == '\\';
    in_string_ = in_string_ != is_mark;
    return !in_string_ && !is_mark;
  }

 private:
  bool in_string_ = false;
  bool is_escaped_ = false;
};

/// Parses one JSON object, or rejects the text under the name `source`. Text that is too large or
/// too deeply nested is rejected before any of it is parsed.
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

/// Returns a value that is a whole number from `low` to `high`, and rejects any other. The
/// library's own conversions would silently round it or wrap it around.
[[nodiscard]] std::int64_t whole_number(const ParsedJson& value, std::int64_t low,
                                        std::int64_t high, const std::string& source,
                                        std::string_view field);

/// Formats JSON on one line. Bytes that are not UTF-8 become U+FFFD.
[[nodiscard]] std::string to_line(const Json& json);
/// Formats JSON on indented lines, with a closing newline.
[[nodiscard]] std::string to_lines(const Json& json);
/// Formats the start of a value, for an error message.
[[nodiscard]] std::string excerpt(const ParsedJson& json);

}  // namespace kiln
