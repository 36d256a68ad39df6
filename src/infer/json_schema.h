#pragma once

#include "system/json.h"
#include "tokenizer/jinja/value.h"

namespace kiln {

inline constexpr std::size_t kLargestSchema = std::size_t{64} << 10U;

/// The schema as XGrammar needs it, with its properties in their order. Rejects one that is too
/// large, and one with a keyword that XGrammar would pass over in silence.
[[nodiscard]] Json checked_schema(const jinja::Value& schema);

}  // namespace kiln
