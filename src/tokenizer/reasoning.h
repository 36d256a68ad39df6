#pragma once

// An assistant's reasoning, for templates that cut it out or that open it in the generation prompt.

#include "tokenizer/chat_renderer.h"

namespace kiln {

[[nodiscard]] bool is_reasoning_field(std::string_view name);

/// How a family of models sets its reasoning apart.
struct ReasoningMarks {
  std::string_view open, close;
  std::string_view padding;  ///< Between each mark and the reasoning.
  std::string_view gap;      ///< Between `close` and the answer.

  /// The marks that the template knows, or null.
  [[nodiscard]] static const ReasoningMarks* of(const ChatRenderer& renderer);

  /// `text` without the marks of an empty block, or either of them, at its end or at its start.
  [[nodiscard]] std::string_view without_marks_at_end(std::string_view text) const;
  [[nodiscard]] std::string_view without_marks_at_start(std::string_view text) const;
  /// Whether `turn`, which a template wrote for `message`, closes the block that it opens, and does
  /// not put a block of its own before that of the message.
  [[nodiscard]] bool is_well_formed(std::string_view turn, const Message& message) const;
};

/// An assistant's message, with its reasoning taken out.
struct Reasoned {
  /// The reasoning is that of the message's fields, or else all of its content up to the closing
  /// mark.
  Reasoned(const Message& message, const ReasoningMarks& reasoning_marks);

  /// What the model must write before the answer proper, if the generation prompt ends in
  /// `prefill`. Nothing if there is reasoning, and the prefill leaves no room for it.
  [[nodiscard]] std::optional<std::string> block_after(std::string_view prefill) const;

  Message answer;
  ReasoningMarks marks;
  std::string reasoning;     ///< Without marks, and without white space at its ends.
  std::string inline_block;  ///< The reasoning as the content had it, with its marks.
};

}  // namespace kiln
