#pragma once

#include <string>
#include <unordered_map>

#include "tokenizer/tokenizer.h"

namespace kiln {

/// Learns a byte-level BPE with GPT-2's pattern. Each thread counts words with its own.
class BpeTrainer {
 public:
  /// The 256 bytes and end-of-text.
  static constexpr int64_t kSmallestVocab = 257;

  BpeTrainer();

  /// Counts the words of a document, or of a part of one that ends where a word does.
  void count(std::string_view text);
  /// Takes over what another has counted.
  void absorb(BpeTrainer other);

  /// Ids 0 to 255 are bytes, the merges follow, and the last is end-of-text. There are fewer than
  /// `vocab` if every word has become one token. The result depends only on the words' counts.
  [[nodiscard]] Tokenizer train(int64_t vocab) const;

 private:
  /// Lets a word be looked up without a copy.
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  Pretokenizer words_;
  std::unordered_map<std::string, int64_t, Hash, std::equal_to<>> counts_;
};

}  // namespace kiln
