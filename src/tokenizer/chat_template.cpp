#include "tokenizer/chat_template.h"

#include <array>

#include "core/check.h"
#include "tokenizer/channels.h"
#include "tokenizer/chat_examples.h"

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
  encoder_.set_spellers(shared.format.spellers);
  shared_ = std::make_shared<const Shared>(std::move(shared));
}

std::vector<int32_t> ChatTemplate::prompt(const std::vector<Message>& messages,
                                          const jinja::Value& tools,
                                          const jinja::Value& variables) {
  const jinja::Text text = shared_->renderer.prompt({messages, tools, variables});
  return encoder_.encode(text.bytes, encoder_.split(text), {}).ids;
}

std::vector<Example> ChatTemplate::examples(const std::vector<Message>& messages,
                                            const jinja::Value& tools,
                                            const jinja::Value& variables, TrainOn train_on) {
  return examples_of({messages, tools, variables}, shared_->renderer, shared_->format, encoder_,
                     train_on);
}

bool ChatTemplate::writes_tools() const { return shared_->renderer.writes_tools(); }

const ReasoningMarks* ChatTemplate::reasoning_marks() const { return shared_->format.reasoning; }

bool ChatTemplate::has_channels() const {
  return shared_->renderer.mentions("<|channel|>") &&
         shared_->renderer.mentions(ChannelReader::kMessageMark);
}

int32_t ChatTemplate::end_of_turn() const {
  return shared_->format.end_of_turn.value_or(shared_->end_of_text);
}

const std::vector<int32_t>& ChatTemplate::stop_tokens() const {
  return shared_->format.stop_tokens;
}

}  // namespace kiln
