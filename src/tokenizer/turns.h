#pragma once

// Finds the assistant's turns in a rendered chat.
//
// Comparing the texts of shorter chats with the whole would fail for templates that rewrite earlier
// turns. Here each byte's origin shows where a message lies, and only the header is compared: it is
// what the template writes after the previous message when it is asked for a generation prompt.

#include "tokenizer/chat_encoder.h"
#include "tokenizer/chat_renderer.h"

namespace kiln {

/// What a template writes around an assistant's turn.
struct TurnFormat {
  std::optional<int32_t> end_of_turn;
  std::vector<int32_t> stop_tokens;  ///< Each ends a turn. They are in ascending order.
  std::string header;   ///< All from the end of a user's text to the start of the answer.
  std::string prefill;  ///< What a generation prompt has after that, such as "<think>\n".
};

/// Learns the format from a sample chat.
[[nodiscard]] TurnFormat turn_format(const ChatRenderer& renderer, const ChatEncoder& encoder,
                                     const Tokenizer& tokenizer);

struct RenderedChat {
  std::span<const Message> messages;
  jinja::Value tools;
  jinja::Text text;
  ChatEncoder::Pieces pieces;
};

/// The turns that are scored, in order. They are those in `{% generation %}`, if there are any.
[[nodiscard]] std::vector<TextSpan> scored_turns(const RenderedChat& chat, const TurnFormat& format,
                                                 const ChatRenderer& renderer);

}  // namespace kiln
