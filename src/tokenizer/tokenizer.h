#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "system/file.h"
#include "system/utf8.h"
#include "tokenizer/encoder.h"

namespace kiln {

/// Texts by their names.
using NamedTexts = std::map<std::string, std::string>;

/// All that is known of a tokenizer.
struct Vocabulary {
  int64_t size = 0;
  int32_t end_of_text = 0;
  int32_t document_start = end_of_text;
  std::vector<int32_t> stop_tokens{end_of_text};
  std::vector<std::string> token_bytes{};  ///< Each token's bytes, if they are known.

  // Only Hugging Face's files have the rest.
  std::shared_ptr<const EncodingRules> rules{};
  std::vector<bool> special{};  ///< By id.
  /// What the post-processor puts before and after a text.
  std::optional<int32_t> prefix{}, suffix{};
  /// How many spaces decoding takes off the start of a text, and whether only from its first token.
  int64_t stripped_spaces = 0;
  bool strips_first_token_only = false;
  std::optional<int32_t> bos{}, pad{};
  NamedTexts chat_templates{};
  NamedTexts files{};  ///< What `save` writes.
};

/// What token ids mean, with all else that a model's folder says about text. Copies are cheap.
class Tokenizer {
 public:
  /// Ids with no spellings, of which the last ends a text.
  explicit Tokenizer(int64_t vocab = 1);
  explicit Tokenizer(Vocabulary known);
  /// Ids 0 to 255 are bytes, and 256 ends a text.
  static Tokenizer bytes();
  /// From tokenizer.json, vocab.json with merges.txt beside it, SentencePiece's tokenizer.model,
  /// llm.c's file, or a folder with one. Under its usual name, a file brings tokenizer_config.json
  /// and the like from its folder.
  static Tokenizer read(const Path& path);
  /// The one in a model's folder, if there is one.
  static std::optional<Tokenizer> saved_in(const Path& folder);

  [[nodiscard]] const Vocabulary& vocabulary() const { return *known_; }
  [[nodiscard]] int64_t vocab() const { return known_->size; }
  [[nodiscard]] bool is_bytes() const;
  [[nodiscard]] bool has_token_bytes() const { return !known_->token_bytes.empty(); }
  [[nodiscard]] bool can_encode() const { return known_->rules != nullptr; }
  /// Whether both turn each text into the same ids. Of a tokenizer that cannot encode, only what it
  /// knows is compared.
  [[nodiscard]] bool gives_same_ids(const Tokenizer& other) const;

  /// The token that Transformers calls `eos_token`.
  [[nodiscard]] int32_t end_of_text() const { return known_->end_of_text; }
  /// Transformers' `bos_token` and `pad_token`, for configs and chat templates.
  [[nodiscard]] std::optional<int32_t> bos_token() const { return known_->bos; }
  [[nodiscard]] std::optional<int32_t> pad_token() const { return known_->pad; }
  /// All that end a generation, in ascending order. End-of-text is among them.
  [[nodiscard]] const std::vector<int32_t>& stop_tokens() const { return known_->stop_tokens; }
  /// Jinja sources. The usual one is named "default".
  [[nodiscard]] const NamedTexts& chat_templates() const { return known_->chat_templates; }

  /// What training puts before each document: the start token if the post-processor adds one, and
  /// else end-of-text.
  [[nodiscard]] int32_t document_start() const { return known_->document_start; }
  /// What training puts after each document, so that the model learns to stop: end-of-text, or
  /// nothing if the next document starts with that anyway.
  [[nodiscard]] std::optional<int32_t> document_end() const;
  /// This tokenizer for a model that was trained from scratch on such documents. Its post-processor
  /// adds `document_start` and nothing else, in kiln and, once saved, in Transformers. One with a
  /// chat template stays as it is, since other programs post-process rendered chats too.
  [[nodiscard]] Tokenizer for_trained_model() const;

  /// Rejects a tokenizer that cannot encode, on behalf of `source`. It must outlive the encoder.
  [[nodiscard]] BpeEncoder encoder(bool special_tokens, const std::string& source) const;
  /// The ids of `text` with what the post-processor adds, but no second start token if the text
  /// opens with one. An empty text gives `document_start` alone, and needs no rules.
  [[nodiscard]] std::vector<int32_t> encode_prompt(std::string_view text,
                                                   bool special_tokens) const;
  /// The second half of `encode_prompt`, for a caller that has encoded the text itself.
  [[nodiscard]] std::vector<int32_t> as_prompt(std::vector<int32_t> tokens) const;
  /// The bytes of these tokens as they stand within a text, which may end within a character. With
  /// no spellings, their ids. TextDecoder gives the text for people to read.
  [[nodiscard]] std::string decode(std::span<const int32_t> tokens) const;

  /// Writes Hugging Face's files, or llm.c's for a tokenizer that came from that.
  void save(const Path& folder) const;

 private:
  friend class TextDecoder;

  std::shared_ptr<const Vocabulary> known_;
};

/// Turns the tokens of one text into whole characters as they arrive. It takes off the leading
/// space that encoding added, so a continuation must follow its prompt through the same decoder.
/// Ids beyond the tokenizer's give no text.
class TextDecoder {
 public:
  explicit TextDecoder(Tokenizer tokenizer, bool skip_special_tokens = false);

  /// Holds back the start of a character whose end has not come.
  [[nodiscard]] std::string push(std::span<const int32_t> tokens);
  [[nodiscard]] std::string finish() { return stream_.finish(); }

 private:
  Tokenizer tokenizer_;
  bool skip_special_tokens_;
  int64_t spaces_to_strip_;
  Utf8Stream stream_;
};

}  // namespace kiln
