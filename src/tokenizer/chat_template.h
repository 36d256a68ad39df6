#pragma once

#include "tokenizer/chat_encoder.h"
#include "tokenizer/messages.h"

namespace kiln {

struct ReasoningMarks;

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

  /// The chat, and then the header of the assistant's next turn. Add no start token to it. `tools`
  /// and `variables` are those of `read_tools` and `read_template_variables`.
  [[nodiscard]] std::vector<int32_t> prompt(const std::vector<Message>& messages,
                                            const jinja::Value& tools = {},
                                            const jinja::Value& variables = {});
  /// In these, each scored turn follows exactly the ids that `prompt` gives for the messages before
  /// it, and has its whole answer and its end-of-turn token. Turns share an example for as long as
  /// the template leaves earlier turns as they were. A chat for which this cannot hold is rejected.
  [[nodiscard]] std::vector<Example> examples(const std::vector<Message>& messages,
                                              const jinja::Value& tools,
                                              const jinja::Value& variables, TrainOn train_on);

  /// Whether the template has a place for tools. If not, a chat that has some is rejected.
  [[nodiscard]] bool writes_tools() const;
  /// The marks that the template puts around reasoning, or null.
  [[nodiscard]] const ReasoningMarks* reasoning_marks() const;
  /// Whether answers come on channels, as channels.h describes.
  [[nodiscard]] bool has_channels() const;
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
