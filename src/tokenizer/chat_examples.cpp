#include "tokenizer/chat_examples.h"

#include <algorithm>
#include <utility>

#include "core/check.h"
#include "tokenizer/origins.h"
#include "tokenizer/turns.h"

namespace kiln {
namespace {

/// Each example repeats the chat's opening, so their size grows with the square of their number.
constexpr std::size_t kMostExamplesOfAChat = 512;

/// The answer is scored. Where the template has generation marks, they decide for the text of
/// messages, but not for the template's own, all of which the model must generate.
std::vector<TextSpan> scored_spans(const Turn& turn, TrainOn train_on) {
  if (train_on == TrainOn::kAll) return {{turn.news, turn.text.size()}};
  const std::u32string& origins = turn.text.origins;
  const bool has_marks =
      std::any_of(origins.begin() + static_cast<std::ptrdiff_t>(turn.answer), origins.end(),
                  [](jinja::Origin origin) {
                    return is_marked(origin) && part_of(origin) != MessagePart::kReasoning;
                  });
  std::vector<TextSpan> spans;
  for (std::size_t at = turn.news; at < origins.size(); ++at) {
    const jinja::Origin origin = origins[at];
    const bool is_message = message_of(origin) > 0;
    const bool is_scored = at >= turn.answer
                               ? !has_marks || !is_message || is_marked(origin)
                               : is_message && is_marked(origin) && !is_assistants(origin);
    if (!is_scored) continue;
    if (spans.empty() || spans.back().end < at) spans.push_back({at, at});
    ++spans.back().end;
  }
  return spans;
}

class TurnJoiner {
 public:
  TurnJoiner(ChatEncoder& encoder, TrainOn train_on) : encoder_(encoder), train_on_(train_on) {}

  void add(const Turn& turn) {
    if (!turn.continues) finish_example();
    const std::vector<TextSpan> scored = scored_spans(turn, train_on_);
    Example joint = encoded(turn.text, scored, TextPlace::kStart);
    const Example prompt = turn.answer == turn.text.size()
                               ? joint
                               : encoded(turn.text.part(0, turn.answer), scored, TextPlace::kStart);
    // A turn that continues starts with the stop token that the example already ends with.
    const std::ptrdiff_t known = turn.continues ? 1 : 0;
    if (prompt.ids.size() > joint.ids.size() ||
        !std::equal(prompt.ids.begin(), prompt.ids.end(), joint.ids.begin())) {
      // A token spans the prompt's end. The model answers the prompt's own ids, but later prompts
      // have the joint ones.
      Example history = current_;
      std::ranges::fill(history.scored, 0);
      append(prompt, known);
      append(
          encoded(turn.text.part(turn.answer), after(scored, turn.answer), TextPlace::kContinued),
          0);
      finish_example();
      current_ = std::move(history);
      std::fill(joint.scored.begin(), joint.scored.end(), 0);
    }
    append(joint, known);
  }

  [[nodiscard]] std::vector<Example> finish() {
    finish_example();
    return std::move(examples_);
  }

 private:
  /// The spans as offsets into the text from `begin` on.
  static std::vector<TextSpan> after(const std::vector<TextSpan>& spans, std::size_t begin) {
    std::vector<TextSpan> result;
    for (const TextSpan& span : spans) {
      if (span.end > begin)
        result.push_back({std::max(span.begin, begin) - begin, span.end - begin});
    }
    return result;
  }

  Example encoded(const jinja::Text& text, std::span<const TextSpan> scored, TextPlace place) {
    return encoder_.encode(text.bytes, encoder_.split(text), scored, place);
  }

  void append(const Example& more, std::ptrdiff_t from) {
    from = std::min(from, std::ssize(more.ids));
    current_.ids.insert(current_.ids.end(), more.ids.begin() + from, more.ids.end());
    current_.scored.insert(current_.scored.end(), more.scored.begin() + from, more.scored.end());
  }

  void finish_example() {
    Example example = std::exchange(current_, {});
    if (!example.scored.empty()) example.scored[0] = 0;  // No token comes before it to predict it.
    if (std::find(example.scored.begin(), example.scored.end(), 1) == example.scored.end()) return;
    if (examples_.size() == kMostExamplesOfAChat) {
      reject(
          "the template rewrites earlier turns, so each turn is an example of its own, and this "
          "chat has more than {}; split it, or give some turns \"weight\": 0",
          kMostExamplesOfAChat);
    }
    examples_.push_back(std::move(example));
  }

  ChatEncoder& encoder_;
  TrainOn train_on_;
  Example current_;
  std::vector<Example> examples_;
};

void check_answers(const Chat& chat, const jinja::Text& text, const ChatRenderer& renderer,
                   const TurnFormat& format) {
  for (std::size_t at = 0, number = 1; number <= chat.messages.size(); ++number) {
    const Message& message = chat.messages[number - 1];
    const std::size_t begin = at;
    while (at < text.size() && message_of(text.origins[at]) <= number) ++at;
    if (message.role != "assistant" || !message.scored) continue;
    if (const auto part = part_left_out(message, number, text.part(begin, at), format.reasoning))
      renderer.refuse_to_leave_out(fmt::format("{} of message {}", *part, number));
  }
}

}  // namespace

std::vector<Example> examples_of(const Chat& chat, const ChatRenderer& renderer,
                                 const TurnFormat& format, ChatEncoder& encoder, TrainOn train_on) {
  TurnReader reader(chat, renderer, format, encoder);
  TurnJoiner joiner(encoder, train_on);
  const bool scores_all = train_on == TrainOn::kAll;
  if (scores_all && !format.end_of_turn) {
    // With no token to end them, turns cannot be told apart, so the chat is one text.
    check_answers(chat, reader.rest().text, renderer, format);
  } else {
    while (const std::optional<Turn> turn = reader.next()) joiner.add(*turn);
  }
  // What follows the last answer is kept, so that an ordinary chat has the ids of its rendering.
  const Turn rest = reader.rest();
  if (rest.continues) {
    joiner.add(rest);
  } else if (scores_all && reader.has_more_messages()) {
    renderer.check_complete(chat, rest.text);
    joiner.add(rest);
  }
  return joiner.finish();
}

}  // namespace kiln
