#pragma once

// Jinja's filters, tests and functions, and Python's methods.

#include <ctime>

#include "tokenizer/jinja/value.h"

namespace kiln::jinja {

struct Arguments {
  std::vector<Value> positional{};
  std::vector<Value> keywords{}, values{};

  /// One value for each of the parameters, which is undefined if it was not given. It rejects any
  /// other argument.
  [[nodiscard]] std::vector<Value> bind(std::string_view function,
                                        const std::vector<std::string_view>& parameters) const;
};

[[nodiscard]] Value apply_filter(std::string_view name, const Value& value, const Arguments& args);
[[nodiscard]] bool apply_test(std::string_view name, const Value& value, const Arguments& args);

[[nodiscard]] bool has_method(const Value& object, std::string_view name);
[[nodiscard]] Value call_method(std::string_view name, const Value& object, const Arguments& args);

[[nodiscard]] bool is_function(std::string_view name);
[[nodiscard]] Value call_function(std::string_view name, const Arguments& args, const std::tm& now);

/// Whether `name` is one of the words, which have a space before and after each.
[[nodiscard]] bool is_among(std::string_view name, std::string_view words);

}  // namespace kiln::jinja
