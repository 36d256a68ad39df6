#include "tokenizer/jinja/format.h"

#include <utf8proc.h>

#include <cmath>
#include <map>

#include "core/check.h"
#include "system/utf8.h"

// NOLINTBEGIN(misc-no-recursion): values nest only so deeply.
namespace kiln::jinja {
namespace {

std::string spelled_number(const Value& value) {
  if (value.is(Kind::kInt)) return std::to_string(value.number());
  if (!value.bytes().empty()) return value.bytes();
  const std::string text = fmt::format("{}", value.to_double());
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

/// Writes a string in quotes. `escape` gives what stands for a character, or nothing to keep it.
template <class Escape>
void print_quoted(const Text& text, char quote, Text& out, const Escape& escape) {
  out.append(std::string(1, quote));
  std::size_t done = 0;
  for (std::size_t at = 0; at < text.size();) {
    const Character c = first_character(std::string_view(text.bytes).substr(at));
    const std::size_t named = std::u32string_view(U"\n\r\t\\").find(c.code);
    std::string spelling = escape(static_cast<uint32_t>(c.code));
    if (named != std::string::npos) spelling = {'\\', std::string_view("nrt\\")[named]};
    if (text.bytes[at] == quote) spelling = {'\\', quote};
    if (!spelling.empty()) {
      out.append(text, done, at);
      out.append(spelling, text.origins[at]);
      done = at + c.length;
    }
    at += c.length;
  }
  out.append(text, done);
  out.append(std::string(1, quote));
}

std::string python_escape(uint32_t code) {
  const utf8proc_category_t category = utf8proc_category(static_cast<int32_t>(code));
  if (code == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS))
    return "";
  if (code < 0x100) return fmt::format("\\x{:02x}", code);
  return code < 0x10000 ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
}

std::string json_escape(uint32_t code, bool ensure_ascii) {
  if (code == '\b' || code == '\f') return code == '\b' ? "\\b" : "\\f";
  if (code >= ' ' && (code < 0x7f || !ensure_ascii)) return "";
  if (code < 0x10000) return fmt::format("\\u{:04x}", code);
  return fmt::format("\\u{:04x}\\u{:04x}", 0xd7c0 + (code >> 10U), 0xdc00 + (code & 0x3ffU));
}

void print_repr(const Value& value, Text& out) {
  if (value.is(Kind::kUndefined)) {
    out.append("Undefined");
  } else if (value.is(Kind::kString)) {
    const bool is_double =
        value.text().find("'") != std::string::npos && value.text().find("\"") == std::string::npos;
    print_quoted(value.text(), is_double ? '"' : '\'', out, python_escape);
  } else {
    print(value, out);
  }
}

void print_container(const Value& value, std::string_view open, std::string_view close, Text& out) {
  out.append(open);
  for (std::size_t i = 0; i < value.items().size(); ++i) {
    if (i > 0) out.append(", ");
    if (value.is(Kind::kDict)) {
      print_repr(value.keys()[i], out);
      out.append(": ");
    }
    print_repr(value.items()[i], out);
  }
  out.append(close);
}

class JsonWriter {
 public:
  JsonWriter(const JsonStyle& style, Text& out) : style_(style), out_(out) {}

  void write(const Value& value, int depth) {
    spend(kStepCost);
    if (value.is(Kind::kString)) {
      print_quoted(value.text(), '"', out_,
                   [&](uint32_t code) { return json_escape(code, style_.ensure_ascii); });
    } else if (value.is(Kind::kNone)) {
      out_.append("null");
    } else if (value.is(Kind::kBool)) {
      out_.append(value.is_true() ? "true" : "false");
    } else if (value.is_number() && std::isfinite(value.to_double())) {
      out_.append(spelled_number(value));
    } else if (value.is(Kind::kList) || value.is(Kind::kTuple) || value.is(Kind::kDict)) {
      write_container(value, depth);
    } else {
      reject("tojson cannot write {}", value.described());
    }
  }

 private:
  void new_line(int depth) {
    if (!style_.indent) return;
    out_.append("\n");
    for (int i = 0; i < depth; ++i) out_.append(*style_.indent);
  }

  void write_container(const Value& value, int depth) {
    const bool is_dict = value.is(Kind::kDict);
    const auto order = style_.sort_keys ? sorted_order(value.keys()) : std::vector<std::size_t>();
    out_.append(is_dict ? "{" : "[");
    for (std::size_t i = 0; i < value.items().size(); ++i) {
      const std::size_t at = order.empty() ? i : order[i];
      if (i > 0) out_.append(style_.comma);
      new_line(depth + 1);
      if (is_dict) {
        const Value& key = value.keys()[at];
        write(key.is(Kind::kString) ? key : Value(to_json(key)), 0);
        out_.append(style_.colon);
      }
      write(value.items()[at], depth + 1);
    }
    if (!value.items().empty()) new_line(depth);
    out_.append(is_dict ? "}" : "]");
  }

  const JsonStyle& style_;
  Text& out_;
};

}  // namespace

void print(const Value& value, Text& out) {
  spend(kStepCost);
  switch (value.kind()) {
    case Kind::kUndefined:
      break;
    case Kind::kNone:
      out.append("None");
      break;
    case Kind::kBool:
      out.append(value.is_true() ? "True" : "False");
      break;
    case Kind::kInt:
    case Kind::kFloat:
      out.append(spelled_number(value));
      break;
    case Kind::kString:
      out.append(value.text());
      break;
    case Kind::kList:
      print_container(value, "[", "]", out);
      break;
    case Kind::kTuple:
      print_container(value, "(", value.items().size() == 1 ? ",)" : ")", out);
      break;
    case Kind::kDict:
      print_container(value, "{", "}", out);
      break;
    default:
      reject("kiln cannot print {}", value.described());
  }
}

Value to_string(const Value& value) {
  if (value.is(Kind::kString)) return value;
  Text text;
  print(value, text);
  return text;
}

Text to_json(const Value& value, const JsonStyle& style) {
  Text text;
  JsonWriter(style, text).write(value, 0);
  return text;
}

std::vector<std::size_t> sorted_order(const std::vector<Value>& keys, bool reverse) {
  const auto before = [&](const Value* a, const Value* b) {
    return reverse ? b->is_less(*a) : a->is_less(*b);
  };
  // A tree stays sound even if the comparison throws, or is no order at all, as with NaN.
  std::multimap<const Value*, std::size_t, decltype(before)> sorted(before);
  for (std::size_t i = 0; i < keys.size(); ++i) sorted.emplace(&keys[i], i);
  std::vector<std::size_t> order;
  order.reserve(keys.size());
  for (const auto& entry : sorted) order.push_back(entry.second);
  return order;
}

}  // namespace kiln::jinja
// NOLINTEND(misc-no-recursion)
