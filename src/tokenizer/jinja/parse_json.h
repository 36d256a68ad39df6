#pragma once

#include "tokenizer/jinja/value.h"

namespace kiln::jinja {

/// Keys keep their order, because templates print them in it. It is undefined if the text is not
/// JSON. With `drop_nulls`, objects lose their fields that are null.
[[nodiscard]] Value parse_json(std::string_view text, bool drop_nulls = false);

}  // namespace kiln::jinja
