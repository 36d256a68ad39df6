// Jinja's filters, and Transformers' own `tojson`.

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "core/parse.h"
#include "tokenizer/jinja/builtins.h"
#include "tokenizer/jinja/format.h"
#include "tokenizer/jinja/operators.h"

// NOLINTBEGIN(misc-no-recursion): `map` applies any filter but itself.
namespace kiln::jinja {
namespace {

/// Follows a path such as "function.name". With no path, it is the value itself.
Value at_path(Value value, const Value& path) {
  if (!path.is(Kind::kString)) return path.is_null() ? value : item_of(value, path);
  for (const Value steps = call_method("split", path, {{Value(".")}});
       const Value& step : steps.items()) {
    const std::optional<int64_t> index = parse_exactly<int64_t>(step.bytes());
    value = item_of(value, index ? Value::integer(*index) : step);
  }
  return value;
}

/// What `sort` and `unique` compare.
std::vector<Value> keys_at(std::vector<Value> items, const Value& path, const Value& has_case) {
  for (Value& item : items) {
    item = at_path(item, path);
    if (item.is(Kind::kString) && !has_case.is_true()) item = call_method("lower", item, {});
  }
  return items;
}

Value sorted_by(const std::vector<Value>& items, const Value& path, const Value& has_case,
                const Value& reverse) {
  std::vector<Value> sorted;
  for (const std::size_t i : sorted_order(keys_at(items, path, has_case), reverse.is_true()))
    sorted.push_back(items[i]);
  return Value::list(std::move(sorted));
}

Value pairs_of(const Value& dict) {
  if (!dict.is(Kind::kDict)) reject("expected a dict, found {}", dict.described());
  return call_method("items", dict, {});
}

Value unique_items(const std::vector<Value>& items, const std::vector<Value>& given) {
  const std::vector<Value> keys = keys_at(items, given[1], given[0]);
  std::vector<Value> kept;
  for (auto key = keys.begin(); key != keys.end(); ++key) {
    if (std::find(keys.begin(), key, *key) == key) kept.push_back(items[key - keys.begin()]);
  }
  return Value::list(std::move(kept), Kind::kGenerator);
}

Value take_first(Arguments& args) {
  if (args.positional.empty()) return {};
  Value first = args.positional[0];
  args.positional.erase(args.positional.begin());
  return first;
}

Value selected(std::string_view name, const Value& list, Arguments args) {
  const Value path = name.ends_with("attr") ? take_first(args) : Value();
  const Value test = take_first(args);
  std::vector<Value> items = list.is_true() ? list.elements() : std::vector<Value>();
  std::erase_if(items, [&](const Value& item) {
    const Value tested = at_path(item, path);
    return (test.is_null() ? tested.is_true() : apply_test(test.bytes(), tested, args)) ==
           name.starts_with("reject");
  });
  return Value::list(std::move(items), Kind::kGenerator);
}

Value mapped(const Value& list, Arguments args) {
  const Value filter = take_first(args);
  if (filter.bytes() == "map") reject("kiln cannot run map within map");
  std::vector<Value> items = list.is_true() ? list.elements() : std::vector<Value>();
  for (Value& item : items) {
    if (filter.is_null()) {
      const std::vector<Value> given = args.bind("map", {"attribute", "default"});
      item = at_path(item, given[0]);
      if (item.is(Kind::kUndefined) && !given[1].is_null()) item = given[1];
    } else {
      spend(kStepCost * args.positional.size());
      item = apply_filter(filter.bytes(), item, args);
    }
  }
  return Value::list(std::move(items), Kind::kGenerator);
}

/// An indent is a string, or a number of spaces.
Value indent_of(const Value& width) {
  return width.is(Kind::kString) ? width : apply_operator("*", Value(" "), width);
}

Value json_of(const Value& value, const Arguments& args) {
  const auto given = args.bind("tojson", {"ensure_ascii", "indent", "separators", "sort_keys"});
  JsonStyle style{given[0].is_true(), given[3].is_true()};
  if (!given[1].is_null()) {
    style.indent = indent_of(given[1]).bytes();
    style.comma = ',';
  }
  if (!given[2].is_null()) {
    style.comma = item_of(given[2], Value::integer(0)).expect_text().bytes;
    style.colon = item_of(given[2], Value::integer(1)).expect_text().bytes;
  }
  spend(given[1].weight() + given[2].weight());
  return to_json(value, style);
}

Value indented(const Value& value, const Arguments& args) {
  const auto given = args.bind("indent", {"width", "first", "blank"});
  const Value indent = indent_of(given[0].is_null() ? Value::integer(4) : given[0]);
  const Value lines = call_method("split", value.expect_text(), {{Value("\n")}});
  Text text;
  for (const Value& line : lines.items()) {
    const bool is_first = &line == lines.items().data();
    if (!is_first) text.append("\n");
    if (is_first ? given[1].is_true() : line.is_true() || given[2].is_true())
      text.append(indent.text());
    text.append(line.text());
  }
  return text;
}

Value number_from(std::string_view name, const Value& value, const Value& otherwise) {
  spend(value.bytes().size());
  const bool is_int = name == "int";
  const std::string_view text = value.is(Kind::kString) ? stripped(value.bytes(), true, true) : "";
  const auto whole = value.is_whole() ? value.number() : parse_exactly<int64_t>(text);
  if (is_int && whole) return Value::integer(*whole);
  const auto real = value.is_number() ? value.to_double() : parse_exactly<double>(text);
  if (!real && !otherwise.is(Kind::kUndefined)) return otherwise;
  const double number = real.value_or(0);
  if (!is_int) return Value::real(number);
  if (std::isnan(number) || std::abs(number) >= 0x1p63) reject("a number is too large for int");
  return Value::integer(static_cast<int64_t>(number));
}

/// Nothing if `name` is no filter of lists.
std::optional<Value> list_filter(std::string_view name, const Value& value, const Arguments& args) {
  if (is_among(name, " select reject selectattr rejectattr ")) return selected(name, value, args);
  if (name == "map") return mapped(value, args);
  if (name == "unique")
    return unique_items(value.elements(), args.bind(name, {"case_sensitive", "attribute"}));
  if (name == "sort") {
    const auto given = args.bind(name, {"reverse", "case_sensitive", "attribute"});
    return sorted_by(value.elements(), given[2], given[1], given[0]);
  }
  if (name == "dictsort") {
    const auto given = args.bind(name, {"case_sensitive", "by", "reverse"});
    return sorted_by(pairs_of(value).items(), Value::integer(given[1].bytes() == "value" ? 1 : 0),
                     given[0], given[2]);
  }
  if (name != "join") return std::nullopt;
  const auto given = args.bind(name, {"d", "attribute"});
  std::vector<Value> parts = value.elements();
  for (Value& part : parts) part = to_string(at_path(part, given[1]));
  return call_method(name, to_string(given[0]), {{Value::list(std::move(parts))}});
}

Value filter_without_arguments(std::string_view name, const Value& value) {
  if (name == "length" || name == "count") return Value::integer(length_of(value));
  if (name == "string") return to_string(value);
  if (name == "safe") return to_string(value).as(Kind::kString, 1);
  if (name == "list") return Value::list(value.elements());
  if (name == "items")
    return (value.is(Kind::kUndefined) ? Value::list({}) : pairs_of(value)).as(Kind::kGenerator);
  if (name == "first" || name == "last")
    return item_of(Value::list(value.elements()), Value::integer(name == "first" ? 0 : -1));
  if (name == "reverse") {
    const bool is_text = value.is(Kind::kString);
    return slice_of(is_text ? value : Value::list(value.elements()), Value::none(), Value::none(),
                    Value::integer(-1))
        .as(is_text ? Kind::kString : Kind::kGenerator);
  }
  reject("kiln cannot run the filter \"{:.40}\"", name);
}

}  // namespace

Value apply_filter(std::string_view name, const Value& value, const Arguments& args) {
  if (name == "trim") return call_method("strip", to_string(value), args);
  if (name == "tojson") return json_of(value, args);
  if (name == "default" || name == "d") {
    const auto given = args.bind(name, {"default_value", "boolean"});
    if (!value.is(Kind::kUndefined) && (value.is_true() || !given[1].is_true())) return value;
    return args.positional.empty() ? to_string(given[0]) : given[0];
  }
  if (is_among(name, " upper lower capitalize title replace "))
    return call_method(name, to_string(value), args);
  if (name == "indent") return indented(value, args);
  if (name == "int" || name == "float")
    return number_from(name, value, args.bind(name, {"default"})[0]);
  if (std::optional<Value> result = list_filter(name, value, args)) return *result;
  if (!args.positional.empty() || !args.keywords.empty())
    reject("kiln cannot run the filter \"{:.40}\" with these arguments", name);
  return filter_without_arguments(name, value);
}

}  // namespace kiln::jinja
// NOLINTEND(misc-no-recursion)
