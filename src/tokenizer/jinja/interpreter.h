#pragma once

#include <ctime>

#include "tokenizer/jinja/parser.h"

namespace kiln::jinja {

/// Runs a template with the variables in a dict. The work that it may do grows with their size. A
/// fault is thrown as an InputError that starts with its line. Threads may share the template.
[[nodiscard]] Text render(const Node& root, const Value& variables, const std::tm& now);

}  // namespace kiln::jinja
