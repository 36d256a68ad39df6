#include "tokenizer/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "tokenizer/jinja/builtins.h"
#include "tokenizer/jinja/format.h"

namespace kiln::jinja {
namespace {

int64_t whole_result(std::string_view symbol, int64_t a, int64_t b) {
  int64_t result = 1;
  bool overflows = false;
  if (symbol == "+") {
    overflows = __builtin_add_overflow(a, b, &result);
  } else if (symbol == "-") {
    overflows = __builtin_sub_overflow(a, b, &result);
  } else if (symbol == "*") {
    overflows = __builtin_mul_overflow(a, b, &result);
  } else if (symbol == "**") {
    spend(b);
    for (; b > 0 && !overflows; --b) overflows = __builtin_mul_overflow(result, a, &result);
  } else if (overflows = a == INT64_MIN; !overflows) {
    // Python rounds a quotient down, where C++ rounds it toward zero.
    const int64_t borrow = a % b != 0 && (a < 0) != (b < 0) ? 1 : 0;
    result = symbol == "%" ? a % b + borrow * b : a / b - borrow;
  }
  if (overflows) reject("the result of {} does not fit in 64 bits", symbol);
  return result;
}

Value arithmetic(std::string_view symbol, const Value& left, const Value& right) {
  const double a = left.to_double();
  const double b = right.to_double();
  if (b == 0 && (symbol[0] == '/' || symbol == "%")) reject("division by zero");
  if (left.is_whole() && right.is_whole() && symbol != "/" && (symbol != "**" || b >= 0))
    return Value::integer(whole_result(symbol, left.number(), right.number()));
  if (symbol == "+" || symbol == "-") return Value::real(symbol == "+" ? a + b : a - b);
  if (symbol == "*" || symbol == "/") return Value::real(symbol == "*" ? a * b : a / b);
  reject("kiln cannot run {} on floats", symbol);
}

/// Jinja escapes HTML in a string that is added to one that is marked `safe`.
void append_operand(const Value& operand, bool is_safe, Text& out) {
  if (is_safe && operand.number() == 0 &&
      operand.bytes().find_first_of("<>&'\"") != std::string::npos)
    reject("kiln cannot add a string with HTML's characters to one that is marked safe");
  out.append(operand.text());
}

/// `count` copies of the parts, which are all strings, all lists or all tuples.
Value repeated(std::initializer_list<Value> parts, int64_t count) {
  const bool is_safe = parts.begin()->number() != 0 || (parts.end() - 1)->number() != 0;
  Text text;
  std::vector<Value> items;
  for (; count > 0; --count) {
    for (const Value& part : parts) {
      spend(kStepCost * (1 + part.items().size()));
      append_operand(part, is_safe, text);
      items.insert(items.end(), part.items().begin(), part.items().end());
    }
  }
  const Kind kind = parts.begin()->kind();
  return kind == Kind::kString ? Value(std::move(text)).as(kind, is_safe ? 1 : 0)
                               : Value::list(std::move(items), kind);
}

bool is_sequence(const Value& value) {
  return value.is(Kind::kString) || value.is(Kind::kList) || value.is(Kind::kTuple);
}

bool contains(const Value& whole, const Value& part) {
  if (whole.is(Kind::kString))
    return whole.text().find(part.expect_text().bytes) != std::string::npos;
  if (whole.is(Kind::kDict)) return whole.find(part) != nullptr;
  if (!whole.is_list() && !whole.is(Kind::kUndefined))
    reject("cannot look for something in {}", whole.described());
  return std::find(whole.items().begin(), whole.items().end(), part) != whole.items().end();
}

Value undefined_as(const Value& key) {
  return key.is(Kind::kString) ? key.as(Kind::kUndefined) : Value();
}

Value loop_attribute(const Value& loop, const Value& key) {
  const std::string& name = key.bytes();
  const int64_t index = loop.number();
  const int64_t left = std::ssize(loop.items()) - index - 1;
  if (name == "index0" || name == "index") return Value::integer(index + (name == "index" ? 1 : 0));
  if (name == "revindex0" || name == "revindex")
    return Value::integer(left + (name == "revindex" ? 1 : 0));
  if (name == "first" || name == "last")
    return Value::boolean((name == "first" ? index : left) == 0);
  if (name == "length") return Value::integer(std::ssize(loop.items()));
  if (name == "previtem") return index > 0 ? loop.items()[index - 1] : undefined_as(key);
  if (name == "nextitem") return left > 0 ? loop.items()[index + 1] : undefined_as(key);
  reject("kiln cannot run loop.{:.40}", name);
}

}  // namespace

Value apply_operator(std::string_view symbol, const Value& left, const Value& right) {
  if (symbol == "==" || symbol == "!=") return Value::boolean((left == right) == (symbol == "=="));
  if (symbol == "in") return Value::boolean(contains(right, left));
  if (symbol[0] == '<' || symbol[0] == '>') {
    return Value::boolean((symbol[0] == '<' ? left.is_less(right) : right.is_less(left)) ||
                          (symbol.size() == 2 && left == right));
  }
  if (symbol == "~") {
    Text text;
    print(left, text);
    print(right, text);
    return text;
  }
  if (left.is_number() && right.is_number()) return arithmetic(symbol, left, right);
  if (symbol == "+" && is_sequence(left) && left.kind() == right.kind())
    return repeated({left, right}, 1);
  if (symbol == "*" && is_sequence(left) && right.is_whole())
    return repeated({left}, right.number());
  if (symbol == "*" && left.is_whole() && is_sequence(right))
    return repeated({right}, left.number());
  reject("cannot apply {} to {} and {}", symbol, left.described(), right.described());
}

Value attribute_of(const Value& object, const Value& name) {
  return has_method(object, name.bytes()) ? Value::function(name.bytes(), {object})
                                          : item_of(object, name);
}

Value item_of(const Value& object, const Value& key) {
  if (object.is(Kind::kUndefined)) reject("cannot look into {}", object.described());
  if (object.is(Kind::kLoop)) return loop_attribute(object, key);
  if (const Value* found = object.find(key)) return *found;
  if (key.is(Kind::kString) && has_method(object, key.bytes()))
    return Value::function(key.bytes(), {object});
  if (!is_sequence(object) || !key.is_whole()) return undefined_as(key);
  const int64_t length = length_of(object);
  const int64_t index = key.number() + (key.number() < 0 ? length : 0);
  if (index < 0 || index >= length) return {};
  if (object.is_list()) return object.items()[index];
  return slice_of(object, Value::integer(index), Value::integer(index + 1), Value::none());
}

Value slice_of(const Value& object, const Value& start, const Value& stop, const Value& step) {
  if (!is_sequence(object)) reject("cannot slice {}", object.described());
  const int64_t length = length_of(object);
  const int64_t stride =
      step.is(Kind::kNone) ? 1 : std::clamp(step.expect_whole(), -length - 1, length + 1);
  if (stride == 0) reject("a slice's step is 0");
  const int64_t low = stride > 0 ? 0 : -1;
  const int64_t high = low + length;
  const auto place = [&](const Value& bound, int64_t otherwise) {
    if (bound.is(Kind::kNone)) return otherwise;
    return std::clamp(bound.number() + (bound.expect_whole() < 0 ? length : 0), low, high);
  };
  const int64_t end = place(stop, stride > 0 ? high : low);
  const std::vector<std::size_t> starts = object.text().character_starts();
  Text text;
  std::vector<Value> items;
  for (int64_t i = place(start, stride > 0 ? low : high); (end - i) * stride > 0; i += stride) {
    if (object.is_list()) {
      items.push_back(object.items()[i]);
    } else {
      text.append(object.text(), starts[i], starts[i + 1]);
    }
  }
  return object.is_list() ? Value::list(std::move(items), object.kind()) : Value(std::move(text));
}

int64_t length_of(const Value& value) {
  if (value.is(Kind::kString)) return std::ssize(value.text().character_starts()) - 1;
  if (!is_sequence(value) && !value.is(Kind::kDict) && !value.is(Kind::kUndefined))
    reject("{} has no length", value.described());
  return std::ssize(value.items());
}

}  // namespace kiln::jinja
