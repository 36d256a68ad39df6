#include "system/json.h"

#include <cmath>

#include "core/format_bytes.h"
#include "system/utf8.h"

namespace kiln {
namespace {

// The largest tokenizer.json files have some 40 MB and two million values.
constexpr std::size_t kLongestText = 256 << 20;
constexpr int64_t kMostValues = 1 << 24;
constexpr int kDeepest = 200;
constexpr std::size_t kLongestExcerpt = 200;

/// The library takes up to about a hundred bytes for each value. It also copies, compares and
/// prints by recursion, so deep nesting would overflow the stack.
void check_limits(std::string_view text, const std::string& source) {
  if (text.size() > kLongestText) {
    reject("{}: it has {}, and the limit for JSON is {}", source, format_bytes(std::ssize(text)),
           format_bytes(kLongestText));
  }
  JsonScanner scanner;
  int depth = 0;
  int64_t values = 0;
  for (const char c : text) {
    if (!scanner.is_syntax(c)) continue;
    const bool opens = c == '[' || c == '{';
    if (opens && ++depth > kDeepest)
      reject("{}: its JSON nests more than {} deep", source, kDeepest);
    if ((opens || c == ',') && ++values > kMostValues)
      reject("{}: its JSON has more than {} values, which is the limit", source, kMostValues);
    // The parser stops at these faults, so the rest of the text does not matter.
    if (c == '\0' || ((c == ']' || c == '}') && --depth < 0)) return;
  }
}

std::string shortened(std::string_view text) {
  return repaired_utf8(text.substr(0, kLongestExcerpt)) +
         (text.size() > kLongestExcerpt ? "…" : "");
}

/// pandas writes 8 as 8.0 if its column has a gap. From 2^53 on, a double may have been rounded.
bool is_int64(const ParsedJson& value) {
  if (value.is_number_unsigned()) return value.get<std::uint64_t>() <= INT64_MAX;
  if (!value.is_number_float()) return value.is_number_integer();
  const auto number = value.get<double>();
  return number == std::trunc(number) && std::abs(number) < 0x1p53;
}

}  // namespace

ParsedJson parse_json_object(std::string_view text, const std::string& source) {
  check_limits(text, source);
  try {
    ParsedJson json = ParsedJson::parse(text);
    if (!json.is_object()) reject("{}: expected a JSON object, found {}", source, json.type_name());
    return json;
  } catch (const ParsedJson::exception& error) {
    reject_json(source, error);
  }
}

void reject_json(const std::string& source, const ParsedJson::exception& error) {
  // The message opens with the library's own code for it, in brackets.
  const std::string_view message = error.what();
  std::string text = shortened(message.substr(message.find(' ') + 1));
  // In JSON Lines the source names the line, and the library's count would contradict it.
  constexpr std::string_view kFirstLine = "line 1, ";
  if (const std::size_t at = text.find(kFirstLine); at != std::string::npos)
    text.erase(at, kFirstLine.size());
  reject("{}: {}", source, text);
}

std::int64_t whole_number(const ParsedJson& value, std::int64_t low, std::int64_t high,
                          const std::string& source, std::string_view field) {
  if (!is_int64(value) || value.get<std::int64_t>() < low || value.get<std::int64_t>() > high) {
    reject("{}: {} is {}, expected a whole number from {} to {}", source, field, excerpt(value),
           low, high);
  }
  return value.get<std::int64_t>();
}

std::string to_line(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string to_lines(const Json& json) {
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string excerpt(const ParsedJson& json) { return shortened(json.dump()); }

}  // namespace kiln
