#include "tokenizer/answers.h"

#include <algorithm>
#include <array>

#include "core/check.h"
#include "tokenizer/origins.h"

namespace kiln {
namespace {

/// The bytes that are not white space, which templates trim at will. Escapes only add to them.
std::size_t visible_bytes(std::string_view text) {
  std::size_t count = 0;
  while (!text.empty()) {
    const Character character = first_character(text);
    if (!jinja::is_space(character.code)) count += character.length;
    text.remove_prefix(character.length);
  }
  return count;
}

/// The visible bytes of all strings within a value, keys included.
std::size_t visible_bytes_within(const jinja::Value& root) {
  std::size_t count = 0;
  for (std::vector waiting{root}; !waiting.empty();) {
    const jinja::Value value = waiting.back();
    waiting.pop_back();
    count += visible_bytes(value.bytes());
    waiting.insert(waiting.end(), value.keys().begin(), value.keys().end());
    waiting.insert(waiting.end(), value.items().begin(), value.items().end());
  }
  return count;
}

class AnswerFinder {
 public:
  AnswerFinder(const jinja::Text& prompt, const Chat& chat, const ChatRenderer& renderer,
               const TurnFormat& format, const ChatEncoder& encoder)
      : prompt_(prompt),
        chat_(chat),
        renderer_(renderer),
        format_(format),
        encoder_(encoder),
        number_(chat.messages.size()),
        message_(chat.messages.back()) {}

  [[nodiscard]] Answer find(const jinja::Text& written) const {
    const std::optional<std::size_t> begin = end_of_prompt_in(written);
    const ReasoningMarks* marks = format_.reasoning;
    if (begin && !part_left_out(message_, number_, written, marks) &&
        (marks == nullptr || marks->is_well_formed(after_history(written), message_)))
      return ended(written.part(*begin), message_);
    if (marks == nullptr) return ended(body_of(message_).text, message_);
    const Reasoned reasoned(message_, *marks);
    const Body body = body_of(reasoned.answer);
    const std::optional<std::string> block = reasoned.block_after(body.prefill);
    if (!block) {
      reject(
          "message {} has reasoning, and {} turns thinking off in its generation prompt; turn it "
          "on in the record's chat_template_kwargs or with --chat-template-kwargs, as in "
          "'{{\"{}\": true}}'",
          number_, renderer_.name(),
          renderer_.mentions("enable_thinking") ? "enable_thinking" : "thinking");
    }
    jinja::Text text(*block, origin_of(number_, true, MessagePart::kReasoning) | jinja::kGenerated);
    text.append(body.text);
    return ended(std::move(text), reasoned.answer);
  }

 private:
  struct Body {
    std::string_view prefill;  ///< What the generation prompt has after the turn's header.
    jinja::Text text;          ///< All that the template writes after that header.
  };

  /// Where the text of the earlier messages ends. What follows holds the turn's header.
  [[nodiscard]] std::size_t end_of_history(const jinja::Text& text) const {
    return end_of_messages(text, 1, number_ - 1);
  }
  [[nodiscard]] std::string_view after_history(const jinja::Text& text) const {
    return std::string_view(text.bytes).substr(end_of_history(text));
  }

  /// The history itself may differ: Mistral's templates drop the system message from it.
  [[nodiscard]] std::optional<std::size_t> end_of_prompt_in(const jinja::Text& written) const {
    if (written.bytes.starts_with(prompt_.bytes)) return prompt_.size();
    const std::string_view header = after_history(prompt_);
    if (!after_history(written).starts_with(header)) return std::nullopt;
    return end_of_history(written) + header.size();
  }

  [[nodiscard]] jinja::Text render_ending_in(std::initializer_list<Message> last) const {
    std::vector<Message> messages(chat_.messages.begin(), chat_.messages.end() - 1);
    messages.insert(messages.end(), last);
    return renderer_.render(chat_.with(messages), false);
  }

  /// What the template writes before a plain answer, but for any marks of reasoning.
  [[nodiscard]] std::string plain_header() const {
    const jinja::Text sample = render_ending_in({{"assistant", "x"}});
    const std::size_t length = start_of_messages(sample, number_) - end_of_history(sample);
    std::string_view header = after_history(sample).substr(0, length);
    if (format_.reasoning != nullptr) header = format_.reasoning->without_marks_at_end(header);
    return std::string(jinja::stripped(header, false, true));
  }

  [[nodiscard]] Body body_of(const Message& message) const {
    const jinja::Text written = render_ending_in({message});
    if (const auto part = part_left_out(message, number_, written, nullptr))
      renderer_.refuse_to_leave_out(fmt::format("{} of message {}", *part, number_));
    const std::string header = plain_header();
    if (!after_history(prompt_).starts_with(header) || !after_history(written).starts_with(header))
      refuse("the generation prompt differs from the turn's header");
    std::string_view rest = after_history(written).substr(header.size());
    if (format_.reasoning != nullptr) rest = format_.reasoning->without_marks_at_start(rest);
    const std::size_t begin = written.size() - jinja::stripped(rest, true, false).size();
    return {after_history(prompt_).substr(header.size()),
            written.part(std::min(begin, start_of_messages(written, number_)))};
  }

  [[nodiscard]] std::optional<TextSpan> first_stop_in(const jinja::Text& text) const {
    const std::vector<int32_t>& stops = format_.stop_tokens;
    for (const ChatEncoder::Pieces pieces = encoder_.split(text);
         const auto& [span, id] : pieces.tokens) {
      if (std::binary_search(stops.begin(), stops.end(), id)) return span;
    }
    return std::nullopt;
  }

  /// Cuts `text` after its stop token. The template may write that only before a next message.
  [[nodiscard]] Answer ended(jinja::Text text, const Message& message) const {
    const std::size_t end = end_of_messages(text, number_, number_);
    std::optional<TextSpan> stop = first_stop_in(text);
    if (!stop && end > 0) {
      const bool calls = !message.fields["tool_calls"].is_null();
      const jinja::Text longer = render_ending_in({message, {calls ? "tool" : "user", "x"}});
      const std::size_t from = end_of_messages(longer, number_, number_);
      text = text.part(0, end);
      if (from > 0)
        text.append(longer, from, std::max(from, start_of_messages(longer, number_ + 1)));
      stop = first_stop_in(text);
    }
    if (!stop) {
      refuse(
          "no end-of-turn token follows it, and eos_token_id in generation_config.json names none "
          "of the tokens that do");
    }
    if (stop->begin < end) refuse("a stop token comes before its end");
    return {text.part(0, stop->end), stop->end - stop->begin};
  }

  [[noreturn]] void refuse(std::string_view reason) const {
    reject("the model cannot learn to generate message {}: in {}, {}; {}", number_,
           renderer_.name(), reason,
           format_.end_of_turn ? "--chat-template FILE gives another template"
                               : "give another --chat-template, or --train-on all");
  }

  const jinja::Text& prompt_;
  const Chat& chat_;
  const ChatRenderer& renderer_;
  const TurnFormat& format_;
  const ChatEncoder& encoder_;
  std::size_t number_;
  const Message& message_;
};

}  // namespace

std::optional<std::string_view> part_left_out(const Message& message, std::size_t number,
                                              const jinja::Text& text,
                                              const ReasoningMarks* marks) {
  std::array<std::size_t, 4> by_part{};
  for (std::size_t at = 0; at < text.size(); ++at) {
    const auto byte = static_cast<unsigned char>(text.bytes[at]);
    if (message_of(text.origins[at]) == number && (byte >= 0x80 || !jinja::is_space(byte)))
      ++by_part.at(static_cast<std::size_t>(part_of(text.origins[at])));
  }
  const auto lacks = [&](MessagePart part, std::size_t bytes) {
    return by_part.at(static_cast<std::size_t>(part)) < bytes;
  };
  std::size_t calls = 0;
  for (const jinja::Value list = message.fields["tool_calls"];
       const jinja::Value& call : list.items()) {
    const jinja::Value function = call["function"];
    calls += visible_bytes_within(function["name"]) + visible_bytes_within(function["arguments"]);
  }
  if (lacks(MessagePart::kCalls, calls)) return "the tool calls";
  if (lacks(MessagePart::kReasoning, visible_bytes_within(message.fields["reasoning_content"])))
    return "the reasoning";
  // A template may take the marks of reasoning out of the content, and write its own.
  const std::string content = message.content.value_or("");
  std::size_t needed = visible_bytes(content);
  if (marks != nullptr && content.find(marks->close) != std::string::npos) {
    needed -= marks->close.size();
    if (content.find(marks->open) != std::string::npos)
      needed -= std::min(needed, marks->open.size());
  }
  if (lacks(MessagePart::kContent, needed)) return "text";
  return std::nullopt;
}

Answer answer_after(const jinja::Text& prompt, const Chat& chat, const jinja::Text& written,
                    const ChatRenderer& renderer, const TurnFormat& format,
                    const ChatEncoder& encoder) {
  return AnswerFinder(prompt, chat, renderer, format, encoder).find(written);
}

}  // namespace kiln
