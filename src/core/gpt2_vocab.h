#pragma once

#include <cstdint>

namespace kiln {

/// The size of GPT-2's vocabulary, by which models and shards that name no tokenizer are known.
inline constexpr std::int64_t kGpt2Vocab = 50257;

}  // namespace kiln
