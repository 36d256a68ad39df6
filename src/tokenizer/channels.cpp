#include "tokenizer/channels.h"
#include <algorithm>
#include <array>

namespace kiln {
namespace {

constexpr std::size_t kNone = std::string_view::npos;
constexpr std::string_view kEndMark = "<|end|>";
constexpr std::string_view kRecipient = "to=functions.";
/// The prompt has the first message's `<|start|>assistant`.
constexpr std::array<std::string_view, 3> kHeaderStarts{"<|channel|>", "<|start|>", " to="};

ChannelText message_after(std::string_view header) {
  if (const std::size_t at = header.find(kRecipient); at != kNone) {
    header.remove_prefix(at + kRecipient.size());
    return {ChannelText::Kind::kCall, "",
            std::string(header.substr(0, header.find_first_of(" <")))};
  }
  return {header.find("<|channel|>analysis") != kNone ? ChannelText::Kind::kReasoning
                                                      : ChannelText::Kind::kContent};
}

}  // namespace

std::string final_text(std::string_view answer) {
  std::string content;
  for (const ChannelText& message : ChannelReader().push(answer, true))
    content += message.kind == ChannelText::Kind::kContent ? message.text : "";
  return content;
}

std::size_t find_mark(std::string_view text, std::string_view mark, bool is_last) {
  if (const std::size_t at = text.find(mark); at != kNone || is_last) return at;
  for (std::size_t at = text.size() - std::min(text.size(), mark.size()); at < text.size(); ++at) {
    if (mark.starts_with(text.substr(at))) return at;
  }
  return kNone;
}

bool ChannelReader::read_header(bool is_last) {
  const bool may_be_header = std::ranges::any_of(kHeaderStarts, [&](std::string_view start) {
    return held_.starts_with(start) || (!is_last && start.starts_with(held_));
  });
  const std::size_t end = may_be_header ? held_.find(kMessageMark) : kNone;
  // An answer that is cut short within a header has nothing more to say.
  if (may_be_header && end == kNone) return false;
  message_ = may_be_header ? message_after(std::string_view(held_).substr(0, end)) : ChannelText();
  if (may_be_header) held_.erase(0, end + kMessageMark.size());
  is_in_header_ = false;
  return true;
}

std::vector<ChannelText> ChannelReader::push(std::string_view text, bool is_last) {
  held_ += text;
  std::vector<ChannelText> found;
  while (!is_in_header_ || read_header(is_last)) {
    const std::size_t end = held_.find(kEndMark);
    if (message_.kind == ChannelText::Kind::kCall && end == kNone && !is_last) break;
    const std::size_t safe = find_mark(held_, kEndMark, is_last);
    found.push_back({message_.kind, held_.substr(0, safe), message_.function});
    held_.erase(0, end == kNone ? safe : end + kEndMark.size());
    if (end == kNone) break;
    is_in_header_ = true;
  }
  return found;
}

}  // namespace kiln
