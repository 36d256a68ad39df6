#pragma once

// Which special tokens give a text its structure, and what it means when plain text spells one.

#include "tokenizer/tokenizer.h"

namespace kiln {

[[nodiscard]] std::vector<AddedToken> special_tokens_in(const Tokenizer& tokenizer);

/// Whether the token starts, ends or pads a text, or names a role in a chat. A special token that
/// has no such role, and that no template writes, is taken for one that the user added for the
/// data.
[[nodiscard]] bool has_role(const AddedToken& token, const Tokenizer& tokenizer);

enum class SpecialTokenMode : uint8_t {
  kAuto,  ///< As kIds, but a text that may only be talking about a control token is refused.
  kIds,
  kText,
};

/// The mode of --special-tokens and --no-special-tokens.
[[nodiscard]] SpecialTokenMode special_token_mode(bool as_ids, bool as_text);

/// Tells text that uses control tokens from text that may only mention them. A control token is a
/// special token that has a role, or that the tokenizer's chat template writes.
class ControlTokens {
 public:
  explicit ControlTokens(const Tokenizer& tokenizer);

  /// Rejects a text that spells control tokens, but none at the start or the end of a line, where
  /// rendered chats and the marks between documents have them. `place` opens the message.
  void refuse_mere_mention(std::string_view text, std::string_view place) const;

 private:
  AddedTokens tokens_;
  std::map<int32_t, std::string> names_;
};

}  // namespace kiln
