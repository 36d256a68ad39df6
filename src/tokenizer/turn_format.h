#pragma once

#include "tokenizer/chat_encoder.h"
#include "tokenizer/reasoning.h"

namespace kiln {

/// What a template writes around its turns.
struct TurnFormat {
  std::optional<int32_t> end_of_turn;
  std::vector<int32_t> stop_tokens;  ///< Each ends a turn. They are in ascending order.
  const ReasoningMarks* reasoning = nullptr;
  /// By id. The tokens that frame turns are the template's alone. Others that it writes, such as
  /// those around a call, are what the model generates, so an assistant's text may have them too.
  std::vector<Speller> spellers{};
};

/// Learns the format from a sample chat.
[[nodiscard]] TurnFormat turn_format(const ChatRenderer& renderer, const ChatEncoder& encoder,
                                     const Tokenizer& tokenizer);

}  // namespace kiln
