#pragma once

#include "tokenizer/tokenizer.h"

namespace kiln {

inline constexpr std::string_view kTokenizerName = "tokenizer.json";
inline constexpr std::string_view kVocabName = "vocab.json";
inline constexpr std::string_view kMergesName = "merges.txt";

/// Reads the text of a tokenizer.json. A field that asks for anything but GPT-2's kind of
/// byte-level BPE is refused by name.
[[nodiscard]] Vocabulary parse_hf_tokenizer(std::string json, const std::string& source);

/// The tokenizer.json that says the same as the two older files.
[[nodiscard]] std::string joined_tokenizer_json(const MappedFile& vocab, const MappedFile& merges);
/// A byte-level BPE with no merges.
[[nodiscard]] std::string bytes_tokenizer_json();

}  // namespace kiln
