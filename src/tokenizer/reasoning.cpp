#include "tokenizer/reasoning.h"

#include <algorithm>
#include <array>

#include "tokenizer/jinja/builtins.h"
#include "tokenizer/jinja/format.h"

namespace kiln {
namespace {

/// The marks of Qwen, DeepSeek and most others; of Gemma 4; and of Mistral.
constexpr std::array kReasoningMarks{ReasoningMarks{"<think>", "</think>", "\n", "\n\n"},
                                     ReasoningMarks{"<|channel>thought", "<channel|>", "\n", ""},
                                     ReasoningMarks{"[THINK]", "[/THINK]", "", ""}};

/// `text` after its leading white space, and after `mark` if that comes next.
std::string_view after_mark(std::string_view text, std::string_view mark) {
  text = jinja::stripped(text, true, false);
  return text.substr(text.starts_with(mark) ? mark.size() : 0);
}

std::string_view before_mark(std::string_view text, std::string_view mark) {
  text = jinja::stripped(text, false, true);
  return text.substr(0, text.size() - (text.ends_with(mark) ? mark.size() : 0));
}

std::size_t count_marks(std::string_view text, std::string_view mark) {
  std::size_t count = 0;
  for (std::size_t at = 0; (at = text.find(mark, at)) != std::string_view::npos; at += mark.size())
    ++count;
  return count;
}

}  // namespace

bool is_reasoning_field(std::string_view name) {
  return name == "reasoning_content" || name == "thinking" || name == "reasoning";
}

const ReasoningMarks* ReasoningMarks::of(const ChatRenderer& renderer) {
  for (const ReasoningMarks& marks : kReasoningMarks) {
    if (renderer.mentions(marks.open) || renderer.mentions(marks.close)) return &marks;
  }
  return nullptr;
}

std::string_view ReasoningMarks::without_marks_at_end(std::string_view text) const {
  return before_mark(before_mark(text, close), open);
}

std::string_view ReasoningMarks::without_marks_at_start(std::string_view text) const {
  return after_mark(after_mark(text, open), close);
}

bool ReasoningMarks::is_well_formed(std::string_view turn, const Message& message) const {
  const std::string own =
      message.content.value_or("") + message.fields["reasoning_content"].bytes();
  // Beside reasoning in a field, marks in the message are only talked about.
  const std::size_t extra = message.fields["reasoning_content"].is_true() ? 1 : 0;
  const auto is_doubled = [&](std::string_view mark) {
    return count_marks(turn, mark) > std::max<std::size_t>(count_marks(own, mark) + extra, 1);
  };
  const bool stays_open =
      count_marks(turn, open) > count_marks(own, open) && count_marks(turn, close) == 0;
  return !is_doubled(open) && !is_doubled(close) && !stays_open;
}

Reasoned::Reasoned(const Message& message, const ReasoningMarks& reasoning_marks)
    : answer{message.role, message.content, jinja::Value::dict({}, {})}, marks(reasoning_marks) {
  const jinja::Value& fields = message.fields;
  for (std::size_t i = 0; i < fields.keys().size(); ++i) {
    if (!is_reasoning_field(fields.keys()[i].bytes()))
      answer.fields.assign(fields.keys()[i], fields.items()[i]);
  }
  reasoning = jinja::stripped(jinja::to_string(fields["reasoning_content"]).bytes(), true, true);
  const std::string content = message.content.value_or("");
  const std::size_t end = content.find(marks.close);
  if (!reasoning.empty() || end == std::string::npos) return;
  const std::string_view whole = content;
  const std::string_view rest = after_mark(whole.substr(end + marks.close.size()), "");
  reasoning = jinja::stripped(after_mark(whole.substr(0, end), marks.open), true, true);
  if (!reasoning.empty()) inline_block = whole.substr(0, whole.size() - rest.size());
  answer.content = rest;
}

std::optional<std::string> Reasoned::block_after(std::string_view prefill) const {
  const std::string_view visible = jinja::stripped(prefill, false, true);
  const bool is_open = visible.ends_with(marks.open);
  if (!is_open && reasoning.empty()) return "";
  if (!is_open && !visible.empty()) return std::nullopt;
  const bool ends_in_space = visible.size() < prefill.size();
  if (!inline_block.empty()) {
    if (!is_open) return inline_block;
    return std::string(jinja::stripped(after_mark(inline_block, marks.open), ends_in_space, false));
  }
  // A template that opens the block with no line break writes none around the closing mark either.
  if (is_open && !ends_in_space) return reasoning + std::string(marks.close);
  std::string block = is_open ? "" : std::string(marks.open).append(marks.padding);
  return block.append(reasoning).append(marks.padding).append(marks.close).append(marks.gap);
}

}  // namespace kiln
