#pragma once

#include "system/json.h"
#include "tokenizer/tokenizer.h"

namespace kiln {

inline constexpr const char* kTokenizerName = "tokenizer.json";
inline constexpr const char* kVocabName = "vocab.json";
inline constexpr const char* kMergesName = "merges.txt";
inline constexpr const char* kSentencePieceName = "tokenizer.model";
inline constexpr const char* kEndOfText = "<|endoftext|>";

/// What a tokenizer.json says. It does not say which token ends a text.
struct HfTokenizer {
  Vocabulary known;
  std::unordered_map<std::string, int32_t> ids;  ///< By the names that the file gives its tokens.
  std::vector<bool> added;                       ///< By id.
};

/// A field that changes ids or text, and that kiln does not implement, is refused by name.
[[nodiscard]] HfTokenizer parse_hf_tokenizer(const ParsedJson& json, const std::string& source);

/// How byte-level files write these bytes, with a visible character for each.
[[nodiscard]] std::string byte_level_name(std::string_view bytes);
/// The tokenizer.json of a byte-level BPE with GPT-2's pattern, and no added tokens yet.
[[nodiscard]] ParsedJson byte_level_json(ParsedJson vocab, ParsedJson merges);
/// An entry of `added_tokens`.
[[nodiscard]] ParsedJson added_token_json(const std::string& content, int64_t id, bool special);
/// A byte-level BPE with no merges.
[[nodiscard]] std::string bytes_tokenizer_json();

}  // namespace kiln
