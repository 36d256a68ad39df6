#pragma once

#include "tokenizer/encoder.h"

namespace kiln {

/// BpeEncoder::last_cut. A cut is made only where the two characters beside it prove that it is
/// safe. With a pattern that kiln has no such proof for, there is never one.
[[nodiscard]] std::size_t last_safe_cut(const EncodingRules& rules, bool with_added_tokens,
                                        std::string_view text, std::size_t from);

}  // namespace kiln
