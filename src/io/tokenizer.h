#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "io/file.h"

namespace kiln {

/// What token ids mean.
class Tokenizer {
 public:
  /// `bytes`, `gpt2`, or the path of llm.c's tokenizer file.
  static Tokenizer named(const std::string& name);
  /// Ids 0 to 255 are bytes, and 256 ends a text.
  static Tokenizer bytes();
  /// GPT-2's ids, without their spellings.
  static Tokenizer gpt2();
  /// The one that `save` left in a model folder, if any.
  static std::optional<Tokenizer> saved_in(const Path& folder);

  [[nodiscard]] int64_t vocab() const { return vocab_; }
  [[nodiscard]] int32_t end_of_text() const { return end_of_text_; }
  [[nodiscard]] bool is_bytes() const { return is_bytes_; }
  [[nodiscard]] bool has_spellings() const { return !spellings_.empty(); }

  /// The text of these tokens; with no spellings, their ids.
  [[nodiscard]] std::string decode(std::span<const int32_t> tokens) const;

  /// Writes `bytes` as Hugging Face's tokenizer files, and other spellings as llm.c's file.
  void save(const Path& folder) const;

 private:
  static Tokenizer from_llmc_file(const Path& path);
  [[nodiscard]] std::string llmc_file() const;

  int64_t vocab_ = 0;
  int32_t end_of_text_ = 0;
  bool is_bytes_ = false;
  std::vector<std::string> spellings_;
};

}  // namespace kiln
