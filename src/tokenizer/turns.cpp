#include "tokenizer/turns.h"

#include <algorithm>

#include "core/check.h"

namespace kiln {
namespace {

/// The number of the message that a byte is from, from 1. It is 0 for the template and the tools.
std::size_t message_at(const jinja::Text& text, std::size_t at) {
  const std::size_t origin = text.origins[at] % jinja::kGenerated;
  return origin == kToolsOrigin ? 0 : origin;
}

/// From each message's first byte to its last, by its number. It is {0, 0} if it has none.
std::vector<TextSpan> extents_of(const jinja::Text& text, std::size_t messages) {
  std::vector<TextSpan> extents(messages + 1);
  for (std::size_t at = 0; at < text.size(); ++at) {
    TextSpan& extent = extents[message_at(text, at)];
    extent = {extent.end == 0 ? at : extent.begin, at + 1};
  }
  extents[0] = {};
  return extents;
}

std::size_t after_last_message(const jinja::Text& text) {
  std::size_t end = text.size();
  while (end > 0 && message_at(text, end - 1) == 0) --end;
  return end;
}

/// Whether the template itself wrote `wanted` at this place.
bool template_wrote(const jinja::Text& text, std::size_t at, std::string_view wanted) {
  if (!std::string_view(text.bytes).substr(at).starts_with(wanted)) return false;
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    if (message_at(text, at + i) != 0) return false;
  }
  return true;
}

std::vector<TextSpan> marked_turns(const RenderedChat& chat) {
  const jinja::Text& text = chat.text;
  std::vector<TextSpan> turns;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const std::size_t begin = at;
    bool has_scored = false;
    bool has_unscored = false;
    for (; at < text.size() && text.origins[at] >= jinja::kGenerated; ++at) {
      if (const std::size_t number = message_at(text, at); number > 0)
        (chat.messages[number - 1].scored ? has_scored : has_unscored) = true;
    }
    if (has_scored && has_unscored)
      reject("the template's generation marks join a turn that is scored to one that is not");
    if (has_scored) turns.push_back({begin, at});
  }
  return turns;
}

class TurnFinder {
 public:
  TurnFinder(const RenderedChat& chat, const TurnFormat& format, const ChatRenderer& renderer)
      : chat_(chat),
        format_(format),
        renderer_(renderer),
        extents_(extents_of(chat.text, chat.messages.size())),
        headers_{format.header} {}

  /// The turn of the message with this number. It must lie after those that were found before it.
  TextSpan find(std::size_t number) {
    number_ = number;
    std::size_t begin = after_header();
    if (template_wrote(chat_.text, begin, format_.prefill)) begin += format_.prefill.size();
    const TextSpan own = extents_[number];
    if (begin < done_ || (own.end > 0 && own.begin < begin)) refuse("its header is out of place");
    done_ = after_stop_token(std::max(begin, own.end));
    for (std::size_t at = begin; at < done_; ++at) {
      const std::size_t origin = chat_.text.origins[at];
      if (origin != 0 && origin != number) refuse("no end-of-turn token follows it");
    }
    return {begin, done_};
  }

 private:
  [[noreturn]] void refuse(std::string_view reason) const {
    reject(
        "cannot tell which tokens are the assistant's in message {}: in {}, {}; give --train-on "
        "all, or a --chat-template with {{% generation %}} marks",
        number_, renderer_.name(), reason);
  }

  std::size_t after_header() {
    if (number_ == 1) refuse("no message comes before it");
    // A header that has been seen before saves rendering the chat again for each turn.
    const std::size_t previous = extents_[number_ - 1].end;
    for (const std::string& header : headers_) {
      if (previous > 0 && !header.empty() && template_wrote(chat_.text, previous, header))
        return previous + header.size();
    }
    const jinja::Text prompt =
        renderer_.render(chat_.messages.first(number_ - 1), chat_.tools, true);
    const std::size_t end = after_last_message(prompt);
    const std::size_t anchor = end == 0 ? 0 : extents_[message_at(prompt, end - 1)].end;
    std::string header = prompt.bytes.substr(end);
    if (header.ends_with(format_.prefill)) header.resize(header.size() - format_.prefill.size());
    if (!template_wrote(chat_.text, anchor, header))
      refuse("the generation prompt differs from the turn's header");
    if (previous > 0 && anchor == previous) headers_.push_back(header);
    return anchor + header.size();
  }

  std::size_t after_stop_token(std::size_t from) {
    const std::vector<int32_t>& stops = format_.stop_tokens;
    for (; next_token_ < chat_.pieces.tokens.size(); ++next_token_) {
      const auto& [span, id] = chat_.pieces.tokens[next_token_];
      if (span.begin >= from && std::binary_search(stops.begin(), stops.end(), id)) return span.end;
    }
    refuse("no end-of-turn token follows it");
  }

  const RenderedChat& chat_;
  const TurnFormat& format_;
  const ChatRenderer& renderer_;
  std::vector<TextSpan> extents_;
  std::vector<std::string> headers_;
  std::size_t number_ = 0;
  std::size_t done_ = 0;
  std::size_t next_token_ = 0;
};

}  // namespace

TurnFormat turn_format(const ChatRenderer& renderer, const ChatEncoder& encoder,
                       const Tokenizer& tokenizer) {
  const std::vector<Message> sample{
      {"user", "One"}, {"assistant", "Two"}, {"user", "Three"}, {"assistant", "Four"}};
  TurnFormat format{std::nullopt, tokenizer.stop_tokens(), "", ""};
  const jinja::Text whole = renderer.render(sample, {}, false);
  const jinja::Text prompt = renderer.render(std::span(sample).first(1), {}, true);
  const std::vector<TextSpan> extents = extents_of(whole, sample.size());

  const ChatEncoder::Pieces pieces = encoder.split(whole);
  // A turn ends with the first special token after its text.
  const auto add_stop_token = [&](std::size_t from, std::size_t to) -> std::optional<int32_t> {
    std::vector<int32_t>& stops = format.stop_tokens;
    for (const auto& [span, id] : pieces.tokens) {
      if (from == 0 || span.begin < from || span.end > to || !tokenizer.vocabulary().special[id])
        continue;
      const auto place = std::lower_bound(stops.begin(), stops.end(), id);
      if (place == stops.end() || *place != id) stops.insert(place, id);
      return id;
    }
    return std::nullopt;
  };
  format.end_of_turn = add_stop_token(extents[4].end, whole.size());
  // Some templates end the last turn with another token than the rest.
  if (format.end_of_turn) add_stop_token(extents[2].end, extents[3].begin);

  format.header = prompt.bytes.substr(after_last_message(prompt));
  if (extents[1].end == 0 || extents[2].begin < extents[1].end) return format;
  const std::string gap = whole.bytes.substr(extents[1].end, extents[2].begin - extents[1].end);
  if (format.header.starts_with(gap)) {
    format.prefill = format.header.substr(gap.size());
    format.header = gap;
  }
  return format;
}

std::vector<TextSpan> scored_turns(const RenderedChat& chat, const TurnFormat& format,
                                   const ChatRenderer& renderer) {
  const std::u16string& origins = chat.text.origins;
  if (std::any_of(origins.begin(), origins.end(),
                  [](jinja::Origin origin) { return origin >= jinja::kGenerated; }))
    return marked_turns(chat);
  TurnFinder finder(chat, format, renderer);
  std::vector<TextSpan> turns;
  for (std::size_t i = 0; i < chat.messages.size(); ++i) {
    if (chat.messages[i].role == "assistant" && chat.messages[i].scored)
      turns.push_back(finder.find(i + 1));
  }
  return turns;
}

}  // namespace kiln
