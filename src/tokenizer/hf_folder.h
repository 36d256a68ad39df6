#pragma once

// The files beside a tokenizer.json or vocab.json, which Transformers reads with it.

#include <array>

#include "tokenizer/tokenizer.h"

namespace kiln {

inline constexpr const char* kTokenizerConfigName = "tokenizer_config.json";
inline constexpr const char* kSpecialTokensName = "special_tokens_map.json";
inline constexpr const char* kAddedTokensName = "added_tokens.json";
inline constexpr const char* kGenerationConfigName = "generation_config.json";
inline constexpr const char* kModelConfigName = "config.json";
inline constexpr const char* kChatTemplateName = "chat_template.jinja";
inline constexpr const char* kMoreChatTemplatesName = "additional_chat_templates";

/// Each of these may be missing.
inline constexpr std::array kCompanionNames{kTokenizerConfigName, kSpecialTokensName,
                                            kAddedTokensName,     kGenerationConfigName,
                                            kModelConfigName,     kChatTemplateName};

/// Reads a tokenizer.json or a vocab.json, and what its folder adds to it.
[[nodiscard]] Vocabulary read_hf_folder(const Path& file);
/// Reads the text of a tokenizer.json that stands alone.
[[nodiscard]] Vocabulary read_hf_json(std::string text, const std::string& source);

/// The same tokenizer, with a post-processor that adds `document_start` and nothing else.
[[nodiscard]] Vocabulary with_start_token_added(Vocabulary known);

}  // namespace kiln
