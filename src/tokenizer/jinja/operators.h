#pragma once

// Arithmetic, comparison and subscripts, by Python's rules.

#include "tokenizer/jinja/value.h"

namespace kiln::jinja {

/// `symbol` is one of + - * / // % ** ~ == != < <= > >= in.
[[nodiscard]] Value apply_operator(std::string_view symbol, const Value& left, const Value& right);

/// `object.name`, which looks for a method first, and `object[key]`, which looks for it last.
[[nodiscard]] Value attribute_of(const Value& object, const Value& name);
[[nodiscard]] Value item_of(const Value& object, const Value& key);
[[nodiscard]] Value slice_of(const Value& object, const Value& start, const Value& stop,
                             const Value& step);
[[nodiscard]] int64_t length_of(const Value& value);

}  // namespace kiln::jinja
