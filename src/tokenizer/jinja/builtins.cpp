#include "tokenizer/jinja/builtins.h"

#include <algorithm>
#include <array>

#include "core/check.h"
#include "tokenizer/jinja/format.h"
#include "tokenizer/jinja/operators.h"

namespace kiln::jinja {
namespace {

Value range_of(const Arguments& args) {
  constexpr std::size_t kLongestRange = 100'000;  // Jinja's sandbox has the same limit.
  const std::vector<Value> given = args.bind("range", {"", "", ""});
  const bool has_start = args.positional.size() > 1;
  const int64_t stop = given[has_start ? 1 : 0].expect_whole();
  const int64_t step = args.positional.size() > 2 ? given[2].expect_whole() : 1;
  std::vector<Value> items;
  for (int64_t i = has_start ? given[0].expect_whole() : 0; step > 0 ? i < stop : i > stop;) {
    if (items.size() == kLongestRange) reject("a range has more than {} items", kLongestRange);
    items.push_back(Value::integer(i));
    if (__builtin_add_overflow(i, step, &i)) break;
  }
  return Value::list(std::move(items));
}

Value dict_of(std::string_view name, const Arguments& args) {
  const Value start = args.positional.empty() ? Value::dict({}, {}) : args.positional[0];
  if (args.positional.size() > 1 || !start.is(Kind::kDict))
    reject("kiln can make a {} only from a dict and keywords", name);
  Value result =
      Value::dict(start.keys(), start.items(), name == "dict" ? Kind::kDict : Kind::kNamespace);
  for (std::size_t i = 0; i < args.keywords.size(); ++i)
    result.assign(args.keywords[i], args.values[i]);
  return result;
}

Value formatted_time(const std::string& format, const std::tm& now) {
  std::array<char, 256> buffer{};
  spend(buffer.size() + format.size());
  const std::size_t length = std::strftime(buffer.data(), buffer.size(), format.c_str(), &now);
  if (length == 0 && !format.empty()) reject("strftime_now's result is too long");
  return Value(std::string_view(buffer.data(), length));
}

/// Nothing if `name` is no test of a value's kind.
std::optional<bool> is_of_kind(std::string_view name, const Value& value) {
  constexpr std::array<std::string_view, 6> kKinds{"undefined", "none",  "boolean",
                                                   "integer",   "float", "string"};
  if (const auto* at = std::find(kKinds.begin(), kKinds.end(), name); at != kKinds.end())
    return value.is(static_cast<Kind>(at - kKinds.begin()));
  if (name == "defined") return !value.is(Kind::kUndefined);
  if (name == "mapping") return value.is(Kind::kDict);
  if (name == "number") return value.is_number();
  if (name == "true" || name == "false")
    return value.is(Kind::kBool) && value.is_true() == (name == "true");
  if (name == "callable") return value.kind() >= Kind::kLoop || value.is(Kind::kUndefined);
  const bool is_iterable = value.is(Kind::kUndefined) || value.is(Kind::kString) ||
                           value.is_list() || value.is(Kind::kDict);
  if (name == "iterable") return is_iterable;
  if (name == "sequence") return is_iterable && !value.is(Kind::kGenerator);
  return std::nullopt;
}

}  // namespace

bool is_among(std::string_view name, std::string_view words) {
  for (std::size_t at = words.find(name, 1); at < words.size() - 1; at = words.find(name, at + 1)) {
    if (words[at - 1] == ' ' && words.find(' ', at) == at + name.size()) return true;
  }
  return false;
}

std::vector<Value> Arguments::bind(std::string_view function,
                                   const std::vector<std::string_view>& parameters) const {
  spend(kStepCost * parameters.size() * (1 + keywords.size()));
  if (positional.size() > parameters.size())
    reject("{} takes at most {} arguments here", function, parameters.size());
  std::vector<Value> bound = positional;
  bound.resize(parameters.size());
  for (std::size_t i = 0; i < keywords.size(); ++i) {
    const auto at = std::find(parameters.begin() + std::ssize(positional), parameters.end(),
                              keywords[i].bytes());
    if (at == parameters.end())
      reject("kiln cannot run {} with {:.40}=", function, keywords[i].bytes());
    bound[at - parameters.begin()] = values[i];
  }
  return bound;
}

bool apply_test(std::string_view name, const Value& value, const Arguments& args) {
  if (args.positional.empty() && args.keywords.empty()) {
    if (const std::optional<bool> result = is_of_kind(name, value)) return *result;
    if (name == "odd" || name == "even") return (value.expect_whole() % 2 == 0) == (name == "even");
  }
  const Value other = args.bind(name, {""})[0];
  if (name == "divisibleby") return !apply_operator("%", value, other).is_true();
  if (name == "sameas" && (other.is_null() || other.is(Kind::kBool)))
    return value.kind() == other.kind() && value == other;
  // The first word of each is the operator.
  for (const std::string_view words : {" == eq equalto ", " != ne ", " < lt lessthan ", " <= le ",
                                       " > gt greaterthan ", " >= ge ", " in "}) {
    if (is_among(name, words) && !args.positional.empty())
      return apply_operator(words.substr(1, words.find(' ', 1) - 1), value, other).is_true();
  }
  reject("kiln cannot run the test \"{:.40}\" with these arguments", name);
}

bool is_function(std::string_view name) {
  return is_among(name, " range dict namespace raise_exception strftime_now ");
}

Value call_function(std::string_view name, const Arguments& args, const std::tm& now) {
  if (name == "range") return range_of(args);
  if (name == "dict" || name == "namespace") return dict_of(name, args);
  if (name == "strftime_now")
    return formatted_time(args.bind(name, {"format"})[0].expect_text().bytes, now);
  reject("the template says: {:.300}", to_string(args.bind(name, {"message"})[0]).bytes());
}

}  // namespace kiln::jinja
