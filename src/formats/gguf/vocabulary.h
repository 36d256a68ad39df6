#pragma once

#include "formats/gguf/file.h"
#include "tokenizer/tokenizer.h"

namespace kiln::gguf {

/// The keys that give llama.cpp the tokenizer, its chat templates and its stop tokens, for a model
/// with `rows` embeddings. It rejects a tokenizer that llama.cpp would split otherwise.
[[nodiscard]] Metadata metadata_of(const Tokenizer& tokenizer, int64_t rows);

}  // namespace kiln::gguf
