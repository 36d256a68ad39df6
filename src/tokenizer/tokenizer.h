#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "system/file.h"
#include "tokenizer/bpe.h"

namespace kiln {

/// All that is known of a tokenizer.
struct Vocabulary {
  int64_t size = 0;
  int32_t end_of_text = 0;
  std::vector<std::string> token_bytes{};  ///< Each token's bytes, if they are known.
  std::optional<Bpe> bpe{};                ///< Only Hugging Face's files have the rules.
  std::string json{};                      ///< With `bpe`, the text of its tokenizer.json.
};

/// What token ids mean. Copies are cheap.
class Tokenizer {
 public:
  /// Ids with no spellings, of which the last ends a text.
  explicit Tokenizer(int64_t vocab = 1);
  /// Ids 0 to 255 are bytes, and 256 ends a text.
  static Tokenizer bytes();
  /// From tokenizer.json, vocab.json with merges.txt beside it, llm.c's file, or a folder with one.
  static Tokenizer read(const Path& path);
  /// The one in a model's folder, if there is one.
  static std::optional<Tokenizer> saved_in(const Path& folder);

  [[nodiscard]] int64_t vocab() const { return known_->size; }
  [[nodiscard]] int32_t end_of_text() const { return known_->end_of_text; }
  [[nodiscard]] bool is_bytes() const;
  [[nodiscard]] bool has_token_bytes() const { return !known_->token_bytes.empty(); }
  [[nodiscard]] bool can_encode() const { return known_->bpe.has_value(); }

  /// Rejects a tokenizer that cannot encode, on behalf of `source`. It must outlive the encoder.
  [[nodiscard]] BpeEncoder encoder(bool special_tokens, const std::string& source) const;
  /// The bytes of these tokens, which may end within a character. With no spellings, their ids.
  [[nodiscard]] std::string decode(std::span<const int32_t> tokens) const;

  /// Writes Hugging Face's files, or llm.c's for a tokenizer that came from that.
  void save(const Path& folder) const;

 private:
  explicit Tokenizer(Vocabulary known);

  std::shared_ptr<const Vocabulary> known_;
};

}  // namespace kiln
