#include "serve/reply.h"

#include <algorithm>

#include <fmt/core.h>
#include <utility>
#include "tokenizer/jinja/builtins.h"

namespace kiln::serve {
namespace {

constexpr std::size_t kNone = std::string_view::npos;

std::size_t visible_start(std::string_view text) {
  return text.size() - jinja::stripped(text, true, false).size();
}

/// The end of what comes before `at`, without its last white space.
std::size_t visible_end(std::string_view text, std::size_t at) {
  return jinja::stripped(text.substr(0, at), false, true).size();
}

}  // namespace

ReplyFormat ReplyFormat::after(std::span<const int32_t> prompt, const ChatTemplate& chat,
                               const Tokenizer& tokenizer) {
  constexpr std::size_t kLastTokens = 32;  // These hold any mark, even at a byte for each token.
  const ReasoningMarks* marks = chat.reasoning_marks();
  const std::string end = tokenizer.decode(prompt.last(std::min(prompt.size(), kLastTokens)));
  return {.reasoning = marks,
          .starts_in_reasoning =
              marks != nullptr && jinja::stripped(end, false, true).ends_with(marks->open),
          .has_channels = chat.has_channels()};
}

ReplySplitter::ReplySplitter(const ReplyFormat& format)
    : format_(&format),
      place_(format.starts_in_reasoning ? Place::kReasoning : Place::kStart),
      follows_mark_(format.starts_in_reasoning) {}

ReplyPart ReplySplitter::push(std::string_view text, bool is_last) {
  if (format_->has_channels) return read_channels(text, is_last);
  held_ += text;
  ReplyPart part;
  if (place_ == Place::kStart) read_start(is_last);
  if (place_ == Place::kReasoning) read_reasoning(is_last, part);
  if (place_ == Place::kContent) read_content(is_last, part);
  if (place_ == Place::kCalls && is_last) read_calls(part);
  return part;
}

ReplyPart ReplySplitter::read_channels(std::string_view text, bool is_last) {
  ReplyPart part;
  for (const ChannelText& message : channels_.push(text, is_last)) {
    std::vector<ToolCall> calls;
    if (message.kind == ChannelText::Kind::kCall && format_->calls != nullptr) {
      const std::string call = fmt::format("{}{}{}{}", format_->calls->marks[0], message.function,
                                           ChannelReader::kMessageMark, message.text);
      std::string_view rest = call;
      calls = format_->calls->take(rest, format_->tools);
    }
    if (calls.empty())
      (message.kind == ChannelText::Kind::kReasoning ? part.reasoning : part.content) +=
          message.text;
    if (!calls.empty() && !(format_->takes_one_call && std::exchange(has_call_, true)))
      part.calls.push_back(calls[0]);
  }
  return part;
}

std::string ReplySplitter::release(std::size_t count) {
  std::string text = held_.substr(0, count);
  held_.erase(0, count);
  if (follows_mark_) text.erase(0, visible_start(text));
  follows_mark_ = follows_mark_ && text.empty();
  return text;
}

void ReplySplitter::read_start(bool is_last) {
  const std::size_t start = visible_start(held_);
  const std::string_view visible = std::string_view(held_).substr(start);
  const ReasoningMarks* marks = format_->reasoning;
  if (marks != nullptr && visible.starts_with(marks->open)) {
    held_.erase(0, start + marks->open.size());
    place_ = Place::kReasoning;
    follows_mark_ = true;
  } else if (marks == nullptr || is_last || !marks->open.starts_with(visible)) {
    place_ = Place::kContent;
  }
}

void ReplySplitter::read_reasoning(bool is_last, ReplyPart& part) {
  const std::string_view close = format_->reasoning->close;
  part.reasoning = release(visible_end(held_, find_mark(held_, close, is_last)));
  if (const std::size_t end = held_.find(close); end != kNone) {
    held_.erase(0, end + close.size());
    place_ = Place::kContent;
    follows_mark_ = true;
  }
}

std::size_t ReplySplitter::find_call(std::string_view text, bool is_last) const {
  std::size_t first = kNone;
  for (const std::string_view mark : format_->calls->marks) {
    if (!mark.empty()) first = std::min(first, find_mark(text, mark, is_last));
  }
  const bool comes_late = has_content_ || first != visible_start(text);
  return format_->calls->is_whole_answer && comes_late ? kNone : first;
}

void ReplySplitter::read_content(bool is_last, ReplyPart& part) {
  if (format_->calls == nullptr) {
    part.content = release(kNone);
    return;
  }
  const std::size_t call = find_call(held_, is_last);
  const bool has_call = find_call(held_, true) != kNone;
  part.content = release(is_last && !has_call ? kNone : visible_end(held_, call));
  has_content_ = has_content_ || !part.content.empty();
  if (has_call) place_ = Place::kCalls;
}

void ReplySplitter::read_calls(ReplyPart& part) {
  std::string_view rest = held_;
  if (follows_mark_) rest.remove_prefix(visible_start(rest));
  for (std::size_t at = 0; (at = find_call(rest, true)) != kNone;) {
    std::string_view after = rest.substr(at);
    const std::vector<ToolCall> calls = format_->calls->take(after, format_->tools);
    if (calls.empty()) break;
    part.content += rest.substr(0, visible_end(rest, at));
    part.calls.insert(part.calls.end(), calls.begin(), calls.end());
    rest = after;
  }
  part.content += part.calls.empty() ? rest : rest.substr(0, visible_end(rest, kNone));
  if (format_->takes_one_call && !part.calls.empty()) part.calls.resize(1);
}

}  // namespace kiln::serve
