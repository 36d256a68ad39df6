#pragma once

#include "tokenizer/chat_encoder.h"
#include "tokenizer/messages.h"

namespace kiln {

enum class TrainOn : uint8_t { kAssistant, kAll };

/// The local date, as YYYY-MM-DD.
[[nodiscard]] std::string todays_date();

/// Turns chats into tokens by a model's Jinja template, as Transformers' `apply_chat_template`
/// does. Faults of the template or of a chat are thrown as InputError. Each thread needs its own
/// copy.
class ChatTemplate {
 public:
  /// Takes the template in `file`, or else the tokenizer's, and rejects a tokenizer that has none.
  /// `date` is what the template sees as today, as YYYY-MM-DD. Empty means the real one.
  explicit ChatTemplate(const Tokenizer& tokenizer, const std::optional<Path>& file = {},
                        const std::string& date = {});

  /// The chat, and then the header of the assistant's next turn. Add no start token to it.
  [[nodiscard]] std::vector<int32_t> prompt(const std::vector<Message>& messages,
                                            const jinja::Value& tools = {});
  /// With kAssistant, each of the assistant's turns is scored, from after its header up to and
  /// including its end-of-turn token. A chat in which those cannot be found is rejected.
  [[nodiscard]] Example example(const std::vector<Message>& messages, const jinja::Value& tools,
                                TrainOn train_on);

  /// The token that ends an assistant's turn. If the template writes none, it is end-of-text.
  [[nodiscard]] int32_t end_of_turn() const;
  /// The tokenizer's stop tokens and the end of turn, in ascending order.
  [[nodiscard]] const std::vector<int32_t>& stop_tokens() const;

 private:
  struct Shared;

  std::shared_ptr<const Shared> shared_;
  ChatEncoder encoder_;
};

/// The tokenizer that a model is trained on chats with, and saved with. It carries the template
/// that is used, and its stop tokens include the end of turn. With no template it gets ChatML.
/// ChatML's two tokens are added if the template needs them, so `vocab()` may grow.
[[nodiscard]] Tokenizer for_chat(const Tokenizer& tokenizer,
                                 const std::optional<Path>& template_file = {});

}  // namespace kiln
