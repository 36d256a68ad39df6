#pragma once

#include "tokenizer/added_tokens.h"
#include "tokenizer/bpe.h"
#include "tokenizer/normalizer.h"
#include "tokenizer/pretokenizer.h"

namespace kiln {

/// The stages that turn text into ids, in their order.
struct EncodingRules {
  AddedTokens added;
  Normalizer normalizer;
  AddedTokens normalized_added;  ///< These are looked for in the normalized text.
  Pretokenizer pretokenizer;
  Bpe bpe;
};

/// Encodes text. Each thread needs its own, and the rules must outlive it.
class BpeEncoder {
 public:
  /// Unless `special_tokens`, the text of a special token is encoded like any other.
  BpeEncoder(const EncodingRules& rules, bool special_tokens);

  /// Appends to `tokens`, with no start or end token. A text that `continues` is what followed a
  /// `last_cut`, and so gets no leading space.
  void encode(std::string_view text, std::vector<int32_t>& tokens, bool continues = false);

  /// The last place, from `from` on, where `text` can be cut so that no id changes, whatever
  /// precedes and follows it; 0 if there is none. Any thread may call this at any time.
  [[nodiscard]] std::size_t last_cut(std::string_view text, std::size_t from) const;

  [[nodiscard]] bool matches_added_tokens() const;

 private:
  const EncodingRules* rules_;
  bool special_tokens_;
  WordEncoder words_;
};

}  // namespace kiln
