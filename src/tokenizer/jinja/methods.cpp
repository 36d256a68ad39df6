// Python's methods of strings and dicts.

#include <utf8proc.h>

#include <algorithm>

#include "core/check.h"
#include "system/utf8.h"
#include "tokenizer/jinja/builtins.h"
#include "tokenizer/jinja/operators.h"

namespace kiln::jinja {
namespace {

Value strip_ends(std::string_view name, const Text& text, const Value& characters) {
  const std::string_view kept =
      stripped(text.bytes, name != "rstrip", name != "lstrip",
               characters.is_null() ? nullptr : &characters.expect_text().bytes);
  const std::size_t begin = kept.data() - text.bytes.data();
  return text.part(begin, begin + kept.size());
}

/// Python counts a missing or negative limit as none.
int64_t limit_of(const Value& count) { return count.is_null() ? -1 : count.expect_whole(); }

std::vector<Value> split_at(const Text& text, const std::string& separator, int64_t most) {
  if (separator.empty()) reject("kiln cannot split or replace at an empty string");
  std::vector<Value> parts;
  std::size_t begin = 0;
  for (std::size_t at = 0;
       std::ssize(parts) != most && (at = text.find(separator, begin)) != std::string::npos;
       begin = at + separator.size())
    parts.emplace_back(text.part(begin, at));
  parts.emplace_back(text.part(begin));
  return parts;
}

std::vector<Value> split_at_spaces(const Text& text, int64_t most) {
  std::vector<Value> parts;
  for (std::string_view rest = text.bytes; !(rest = stripped(rest, true, false)).empty();) {
    const std::size_t begin = text.size() - rest.size();
    while (!rest.empty() && (std::ssize(parts) == most || !is_space(first_character(rest).code)))
      rest.remove_prefix(first_character(rest).length);
    parts.emplace_back(text.part(begin, text.size() - rest.size()));
  }
  return parts;
}

Value joined_by(const Text& separator, const std::vector<Value>& parts) {
  Text text;
  for (const Value& part : parts) {
    if (&part != parts.data()) text.append(separator);
    text.append(part.expect_text());
  }
  return text;
}

/// Maps one character to one, which leaves out a few of Python's cases, such as ß to SS.
Value in_case(std::string_view name, const Text& text) {
  spend(4 * text.size());
  Text result;
  bool follows_letter = false;
  for (std::size_t at = 0; at < text.size();) {
    const Character c = first_character(std::string_view(text.bytes).substr(at));
    const int32_t upper = utf8proc_toupper(static_cast<int32_t>(c.code));
    const int32_t lower = utf8proc_tolower(static_cast<int32_t>(c.code));
    const bool is_upper = name == "upper" || (name == "capitalize" && at == 0) ||
                          (name == "title" && !follows_letter);
    result.append(utf8_of(is_upper ? upper : lower), text.origins[at]);
    follows_letter = upper != lower;
    at += c.length;
  }
  return result;
}

bool has_affix(const std::string& text, const Value& affixes, bool at_start) {
  spend(affixes.weight());
  const std::vector<Value> all = affixes.is(Kind::kTuple) ? affixes.items() : std::vector{affixes};
  return std::any_of(all.begin(), all.end(), [&](const Value& affix) {
    const std::string& wanted = affix.expect_text().bytes;
    return at_start ? text.starts_with(wanted) : text.ends_with(wanted);
  });
}

Value string_method(std::string_view name, const Text& text, const Arguments& args) {
  if (name == "split") {
    const std::vector<Value> given = args.bind(name, {"sep", "maxsplit"});
    const int64_t most = limit_of(given[1]);
    return Value::list(given[0].is_null() ? split_at_spaces(text, most)
                                          : split_at(text, given[0].expect_text().bytes, most));
  }
  if (name == "replace") {
    const std::vector<Value> given = args.bind(name, {"old", "new", "count"});
    return joined_by(given[1].expect_text(),
                     split_at(text, given[0].expect_text().bytes, limit_of(given[2])));
  }
  const Value argument = args.bind(name, {"chars"})[0];
  if (name.ends_with("strip")) return strip_ends(name, text, argument);
  if (name.ends_with("swith"))
    return Value::boolean(has_affix(text.bytes, argument, name == "startswith"));
  if (name == "join") return joined_by(text, argument.elements());
  if (name == "count")
    return Value::integer(std::ssize(split_at(text, argument.expect_text().bytes, -1)) - 1);
  if (name != "find") return in_case(name, text);
  const std::size_t at = text.find(argument.expect_text().bytes);
  return Value::integer(at == std::string::npos ? -1 : length_of(text.part(0, at)));
}

Value dict_method(std::string_view name, const Value& dict, const Arguments& args) {
  if (name == "get") {
    const std::vector<Value> given = args.bind(name, {"", ""});
    if (const Value* found = dict.find(given[0])) return *found;
    return args.positional.size() > 1 ? given[1] : Value::none();
  }
  if (name != "items") return Value::list(name == "keys" ? dict.keys() : dict.items());
  std::vector<Value> pairs;
  pairs.reserve(dict.keys().size());
  for (std::size_t i = 0; i < dict.keys().size(); ++i)
    pairs.push_back(Value::list({dict.keys()[i], dict.items()[i]}, Kind::kTuple));
  return Value::list(std::move(pairs));
}

}  // namespace

bool has_method(const Value& object, std::string_view name) {
  if (object.is(Kind::kDict)) return is_among(name, " get items keys values ");
  return object.is(Kind::kString) &&
         is_among(name,
                  " strip lstrip rstrip split replace startswith endswith join count find upper"
                  " lower capitalize title ");
}

Value call_method(std::string_view name, const Value& object, const Arguments& args) {
  return object.is(Kind::kDict) ? dict_method(name, object, args)
                                : string_method(name, object.text(), args);
}

}  // namespace kiln::jinja
