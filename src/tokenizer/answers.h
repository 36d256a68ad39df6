#pragma once

// Finds what a model must generate after a prompt to give an assistant's message.
//
// That is what the template writes for the message when it is the last. Where the template cuts
// the reasoning out, or its generation prompt opens a block of reasoning that its turns lack, the
// reasoning is written here and the template writes the rest.

#include "tokenizer/turn_format.h"

namespace kiln {

/// The part of message `number` that `text` lacks, such as "the reasoning", or nothing.
[[nodiscard]] std::optional<std::string_view> part_left_out(const Message& message,
                                                            std::size_t number,
                                                            const jinja::Text& text,
                                                            const ReasoningMarks* marks);

struct Answer {
  jinja::Text text;        ///< Up to and including its stop token.
  std::size_t stop_bytes;  ///< The length of that token's name.
};

/// The answer for the last message of `chat`. `prompt` is the generation prompt of those before it,
/// and `written` is the rendering of them all. It rejects a message that cannot follow the prompt
/// whole.
[[nodiscard]] Answer answer_after(const jinja::Text& prompt, const Chat& chat,
                                  const jinja::Text& written, const ChatRenderer& renderer,
                                  const TurnFormat& format, const ChatEncoder& encoder);

}  // namespace kiln
