#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "core/check.h"

namespace kiln {

/// Keeps keys in the order that they were written.
using Json = nlohmann::ordered_json;

/// Parses a JSON object and hands it to `read`. Any fault in its syntax, or in the fields that
/// `read` asks for, becomes an InputError that names `source`.
template <class Read>
auto read_json_object(std::string_view text, const std::string& source, const Read& read) {
  try {
    const Json json = Json::parse(text);
    if (!json.is_object()) reject("{}: expected a JSON object, found {}", source, json.type_name());
    return read(json);
  } catch (const Json::exception& error) {
    reject("{}: {}", source, error.what());
  }
}

/// One line. Bytes that are not UTF-8 become U+FFFD.
inline std::string to_line(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace kiln
