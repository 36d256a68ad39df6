#include "tokenizer/turns.h"

#include <algorithm>

#include "core/check.h"
#include "tokenizer/origins.h"

namespace kiln {
namespace {

/// Rendering each turn's prompt takes quadratic time. So after this many turns, one that stands in
/// the whole chat with the outline of a turn that was rendered is taken from there.
constexpr std::size_t kTurnsAlwaysRendered = 16;
constexpr std::size_t kMostOutlines = 64;
/// Symbols below this are the template's bytes.
constexpr char32_t kFirstRunSymbol = 256;

/// The numbers of the assistant's messages that are to be scored, the last first. A template with
/// generation marks leaves out the turns that it does not mark.
std::vector<std::size_t> scored_messages(const Chat& chat, const jinja::Text& whole) {
  std::vector<uint8_t> is_written(chat.messages.size() + 1);
  std::vector<uint8_t> has_mark = is_written;
  for (const jinja::Origin origin : whole.origins)
    (is_marked(origin) ? has_mark : is_written)[message_of(origin)] = 1;
  const bool uses_marks = std::find(has_mark.begin(), has_mark.end(), 1) != has_mark.end();
  std::vector<std::size_t> numbers;
  // No prompt comes before a first message, so that is only context.
  for (std::size_t number = chat.messages.size(); number > 1; --number) {
    const Message& message = chat.messages[number - 1];
    const bool is_unmarked = uses_marks && is_written[number] != 0 && has_mark[number] == 0;
    if (message.role == "assistant" && message.scored && !is_unmarked) numbers.push_back(number);
  }
  return numbers;
}

}  // namespace

TurnReader::TurnReader(const Chat& chat, const ChatRenderer& renderer, const TurnFormat& format,
                       const ChatEncoder& encoder)
    : chat_(chat),
      renderer_(renderer),
      format_(format),
      encoder_(encoder),
      whole_(renderer.render(chat, false)),
      numbers_(scored_messages(chat, whole_)) {}

std::optional<Turn> TurnReader::next() {
  while (!numbers_.empty()) {
    const std::size_t number = numbers_.back();
    numbers_.pop_back();
    if (is_in_whole_ && rendered_ >= kTurnsAlwaysRendered && !numbers_.empty()) {
      for (const Outline& outline : outlines_) {
        if (std::optional<Turn> turn = by_outline(number, outline)) return turn;
      }
    }
    if (std::optional<Turn> turn = by_rendering(number)) return turn;
  }
  return std::nullopt;
}

Turn TurnReader::rest() const { return turn_of(whole_, whole_.size()); }

Turn TurnReader::turn_of(const jinja::Text& text, std::size_t answer) const {
  if (done_ == 0) return {text, false, 0, answer};
  if (text_.size() > answer || !text.bytes.starts_with(text_))
    return {text, false, std::min(start_of_messages(text, done_ + 1), answer), answer};
  const std::size_t begin = text_.size() - stop_bytes_;
  return {text.part(begin), true, stop_bytes_, answer - begin};
}

std::optional<Turn> TurnReader::by_rendering(std::size_t number) {
  const Chat history = chat_.first(number - 1);
  jinja::Text text;
  try {
    text = renderer_.prompt(history);
  } catch (const InputError&) {
    // A greeting is only context too, if the template makes no prompt of a system message alone.
    if (std::all_of(history.messages.begin(), history.messages.end(),
                    [](const Message& message) { return message.role == "system"; }))
      return std::nullopt;
    throw;
  }
  const Chat chat = chat_.first(number);
  const Answer answer = answer_after(
      text, chat, number == chat_.messages.size() ? whole_ : renderer_.render(chat, false),
      renderer_, format_, encoder_);
  const std::size_t asked = text.size();
  text.append(answer.text);
  Turn turn = turn_of(text, asked);
  is_in_whole_ = whole_.bytes.starts_with(text.bytes);
  if (is_in_whole_ && turn.continues)
    remember_outline(number, asked, text.size(), answer.stop_bytes);
  ++rendered_;
  done_ = number;
  text_ = std::move(text.bytes);
  stop_bytes_ = answer.stop_bytes;
  return turn;
}

char32_t TurnReader::symbol_at(std::size_t at) const {
  const jinja::Origin origin = unmarked(whole_.origins[at]);
  if (message_of(origin) <= done_) return static_cast<unsigned char>(whole_.bytes[at]);
  return kFirstRunSymbol + origin - origin_of(done_, false, MessagePart::kContent);
}

std::size_t TurnReader::after_symbol(std::size_t at) const {
  const char32_t symbol = symbol_at(at++);
  while (symbol >= kFirstRunSymbol && at < whole_.size() && symbol_at(at) == symbol) ++at;
  return at;
}

void TurnReader::remember_outline(std::size_t number, std::size_t answer, std::size_t end,
                                  std::size_t stop_bytes) {
  if (numbers_.size() + rendered_ <= kTurnsAlwaysRendered) return;
  // Where the prompt ends within the message's own text, an outline cannot tell.
  if (start_of_messages(whole_, number) < answer) return;
  Outline outline{{}, 0, number - done_, stop_bytes};
  for (std::size_t at = text_.size(); at < end; at = after_symbol(at)) {
    outline.symbols += symbol_at(at);
    if (at < answer) ++outline.answer;
  }
  if (outlines_.size() == kMostOutlines) outlines_.erase(outlines_.begin());
  outlines_.push_back(std::move(outline));
}

std::optional<Turn> TurnReader::by_outline(std::size_t number, const Outline& outline) {
  if (number - done_ != outline.messages) return std::nullopt;
  const std::size_t begin = text_.size() - stop_bytes_;
  std::size_t end = text_.size();
  std::size_t answer = 0;
  for (std::size_t i = 0; i < outline.symbols.size(); ++i, end = after_symbol(end)) {
    if (end == whole_.size() || symbol_at(end) != outline.symbols[i]) return std::nullopt;
    if (i == outline.answer) answer = end;
  }
  Turn turn{whole_.part(begin, end), true, stop_bytes_, answer - begin};
  for (std::size_t other = done_ + 1; other <= number; ++other) {
    if (part_left_out(chat_.messages[other - 1], other, turn.text, format_.reasoning))
      return std::nullopt;
  }
  const std::size_t header = end_of_messages(turn.text, 1, number - 1);
  if (format_.reasoning != nullptr &&
      !format_.reasoning->is_well_formed(std::string_view(turn.text.bytes).substr(header),
                                         chat_.messages[number - 1]))
    return std::nullopt;
  done_ = number;
  text_.append(whole_.bytes, text_.size(), end - text_.size());
  stop_bytes_ = outline.stop_bytes;
  return turn;
}

}  // namespace kiln
