#pragma once

#include "formats/gguf/file.h"
#include "model/config.h"
#include "tokenizer/tokenizer.h"

namespace kiln::gguf {

/// The keys that give llama.cpp the tokenizer, its chat templates and its stop tokens. It
/// rejects a tokenizer that llama.cpp would split otherwise.
[[nodiscard]] Metadata metadata_of(const Tokenizer& tokenizer, const Config& model);

}  // namespace kiln::gguf
