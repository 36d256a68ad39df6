#include "serve/literal_reader.h"

#include "system/json.h"
#include "tokenizer/jinja/builtins.h"

namespace kiln::serve {
namespace {

constexpr std::string_view kGemmaQuote = R"(<|"|>)";

std::string checked_json(std::string text) {
  // The parser would take a NUL for the end of the text.
  if (text.find('\0') != std::string::npos || !ParsedJson::accept(text))
    reject("a value is not valid");
  return text;
}

}  // namespace

bool LiteralReader::accept(std::string_view mark) {
  const std::string_view next = jinja::stripped(rest_, true, false);
  if (!next.starts_with(mark)) return false;
  rest_ = next.substr(mark.size());
  return true;
}

void LiteralReader::expect(std::string_view mark) {
  if (!accept(mark)) reject("expected {}", mark);
}

std::string_view LiteralReader::until(std::string_view mark) {
  const std::size_t end = rest_.find(mark);
  if (end == std::string_view::npos) reject("expected {}", mark);
  const std::string_view before = rest_.substr(0, end);
  rest_.remove_prefix(end + mark.size());
  return before;
}

std::string LiteralReader::string_until(char quote) {
  std::string json = "\"";
  for (std::size_t i = 0; i < rest_.size(); ++i) {
    if (rest_[i] == quote) {
      rest_.remove_prefix(i + 1);
      return json + '"';
    }
    const bool is_escaped = rest_[i] == '\\' && i + 1 < rest_.size();
    const char byte = rest_[is_escaped ? ++i : i];
    // JSON escapes only the double quotation mark, and Python only the kind around the string.
    if (byte == '"' || (is_escaped && byte != '\'')) json += '\\';
    json += byte;
  }
  reject("a string does not end");
}

std::string LiteralReader::scalar(bool is_key) {
  if (accept(kGemmaQuote)) return to_line(until(kGemmaQuote));
  if (accept("\"")) return string_until('"');
  if (accept("'")) return string_until('\'');
  rest_ = jinja::stripped(rest_, true, false);
  const std::string_view word =
      jinja::stripped(rest_.substr(0, rest_.find_first_of("{}[](),:=<\"'")), false, true);
  if (word.empty()) reject("expected a value");
  rest_.remove_prefix(word.size());
  if (is_key || rest_.starts_with(':')) return to_line(word);
  if (word == "None") return "null";
  if (word == "True") return "true";
  return std::string(word == "False" ? "false" : word);
}

std::string LiteralReader::value() {
  std::string json;
  int64_t depth = 0;
  do {
    if (accept("{") || accept("[")) {
      ++depth;
    } else if (accept("}") || accept("]")) {
      --depth;
    } else if (!accept(",") && !accept(":")) {
      json += scalar(false);
      continue;
    }
    json += *(rest_.data() - 1);  // The mark that was just taken.
  } while (depth > 0);
  return checked_json(std::move(json));
}

LiteralReader::Members LiteralReader::members(std::string_view separator, std::string_view close) {
  Members all;
  while (!accept(close)) {
    if (!all.empty()) expect(",");
    std::string key = ParsedJson::parse(checked_json(scalar(true)));
    expect(separator);
    all.emplace_back(std::move(key), value());
  }
  return all;
}

std::string object_text(const LiteralReader::Members& members) {
  std::string text = "{";
  for (const auto& [key, value] : members)
    text += fmt::format("{}{}:{}", text.size() > 1 ? "," : "", to_line(key), value);
  return text + '}';
}

}  // namespace kiln::serve
