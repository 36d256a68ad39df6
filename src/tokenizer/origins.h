#pragma once

// What the origin of a byte in a rendered chat says: the message that it is from, and which part.

#include "tokenizer/jinja/text.h"

namespace kiln {

enum class MessagePart : uint8_t {
  kContent,
  kReasoning,
  kCalls,  ///< The names and arguments of tool calls.
  kOther,
};

/// Messages are numbered from 1, so that 0 is the template's own text.
[[nodiscard]] constexpr jinja::Origin origin_of(std::size_t message, bool is_assistant,
                                                MessagePart part) {
  return static_cast<jinja::Origin>(8 * message + (is_assistant ? 4 : 0) +
                                    static_cast<std::size_t>(part));
}

/// The tools' schemas and the template's variables belong to no message.
inline constexpr jinja::Origin kToolsOrigin = 1;
inline constexpr jinja::Origin kVariablesOrigin = 2;

/// The origin without the mark of `{% generation %}`.
[[nodiscard]] constexpr jinja::Origin unmarked(jinja::Origin origin) {
  return origin % jinja::kGenerated;
}
[[nodiscard]] constexpr bool is_marked(jinja::Origin origin) { return origin >= jinja::kGenerated; }
[[nodiscard]] constexpr bool is_templates(jinja::Origin origin) { return unmarked(origin) == 0; }
[[nodiscard]] constexpr bool is_assistants(jinja::Origin origin) { return origin % 8 >= 4; }
[[nodiscard]] constexpr std::size_t message_of(jinja::Origin origin) {
  return unmarked(origin) / 8;
}
[[nodiscard]] constexpr MessagePart part_of(jinja::Origin origin) {
  return static_cast<MessagePart>(origin % 4);
}

/// The offset of the first byte of messages `first` and later, or the text's size.
[[nodiscard]] inline std::size_t start_of_messages(const jinja::Text& text, std::size_t first) {
  std::size_t at = 0;
  while (at < text.size() && message_of(text.origins[at]) < first) ++at;
  return at;
}

/// The offset after the last byte of messages `first` to `last`, or 0.
[[nodiscard]] inline std::size_t end_of_messages(const jinja::Text& text, std::size_t first,
                                                 std::size_t last) {
  for (std::size_t end = text.size(); end > 0; --end) {
    const std::size_t number = message_of(text.origins[end - 1]);
    if (number >= first && number <= last) return end;
  }
  return 0;
}

}  // namespace kiln
