#pragma once

#include "tokenizer/chat_encoder.h"
#include "tokenizer/special_tokens.h"

namespace kiln {

/// Encodes a prompt and its answer for a model that has no chat template. The prompt gets the ids
/// that generation gives it, so no token spans both. Each thread needs its own copy.
class PairEncoder {
 public:
  PairEncoder(Tokenizer tokenizer, SpecialTokenMode mode);

  /// The answer is followed by end-of-text, unless it ends with that itself.
  [[nodiscard]] Example encode(std::string_view prompt, std::string_view answer, TrainOn train_on);

 private:
  Tokenizer tokenizer_;
  SpecialTokenMode mode_;
  ControlTokens control_;
  BpeEncoder encoder_;
};

}  // namespace kiln
