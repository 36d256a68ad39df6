#include "tokenizer/chat_template.h"

#include <array>

#include "core/check.h"
#include "tokenizer/turns.h"

namespace kiln {

std::string todays_date() {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  std::array<char, 32> text{};
  return {text.data(),
          std::strftime(text.data(), text.size(), "%Y-%m-%d", localtime_r(&now, &local))};
}

struct ChatTemplate::Shared {
  ChatRenderer renderer;
  int32_t end_of_text;
  TurnFormat format{};
};

ChatTemplate::ChatTemplate(const Tokenizer& tokenizer, const std::optional<Path>& file,
                           const std::string& date)
    : encoder_(tokenizer) {
  Shared shared{{tokenizer, file, date.empty() ? todays_date() : date}, tokenizer.end_of_text()};
  try {
    shared.format = turn_format(shared.renderer, encoder_, tokenizer);
  } catch (const InputError& error) {
    reject("{} (on a sample chat of a user and the assistant)", error.what());
  }
  shared_ = std::make_shared<const Shared>(std::move(shared));
}

std::vector<int32_t> ChatTemplate::prompt(const std::vector<Message>& messages,
                                          const jinja::Value& tools) {
  const jinja::Text text = shared_->renderer.render(messages, tools, true);
  shared_->renderer.check_complete(messages, tools, text);
  return encoder_.encode(text.bytes, encoder_.split(text), {}).ids;
}

Example ChatTemplate::example(const std::vector<Message>& messages, const jinja::Value& tools,
                              TrainOn train_on) {
  RenderedChat chat{messages, tools, shared_->renderer.render(messages, tools, false), {}};
  shared_->renderer.check_complete(messages, tools, chat.text);
  chat.pieces = encoder_.split(chat.text);
  const std::vector<TextSpan> scored = train_on == TrainOn::kAll
                                           ? std::vector{TextSpan{0, chat.text.size()}}
                                           : scored_turns(chat, shared_->format, shared_->renderer);
  Example example = encoder_.encode(chat.text.bytes, chat.pieces, scored);
  if (!example.scored.empty()) example.scored[0] = 0;  // No token comes before it to predict it.
  return example;
}

int32_t ChatTemplate::end_of_turn() const {
  return shared_->format.end_of_turn.value_or(shared_->end_of_text);
}

const std::vector<int32_t>& ChatTemplate::stop_tokens() const {
  return shared_->format.stop_tokens;
}

}  // namespace kiln
