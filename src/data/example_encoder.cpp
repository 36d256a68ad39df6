#include "data/example_encoder.h"

#include "core/check.h"

namespace kiln {
namespace {

/// A run that began under older rules goes on, though a pair mentions a control token.
SpecialTokenMode special_token_mode_of(const TextOptions& reading) {
  const bool is_older_run = !reading.rules.refuses_ambiguity && !reading.no_special_tokens;
  return special_token_mode(reading.special_tokens || is_older_run, reading.no_special_tokens);
}

}  // namespace

ExampleEncoder::ExampleEncoder(const Tokenizer& base, const TextOptions& reading,
                               const ExampleOptions& options, bool has_plain_pairs)
    : tokenizer_(base), train_on_(options.train_on), plain_(base, special_token_mode_of(reading)) {
  if (has_plain_pairs && base.chat_templates().empty() && options.chat_template.empty()) return;
  if (reading.special_tokens || reading.no_special_tokens) {
    reject(
        "--special-tokens and --no-special-tokens do not apply to chats, in which only the "
        "template writes such tokens");
  }
  std::optional<Path> file;
  if (!options.chat_template.empty()) file = options.chat_template;
  tokenizer_ = for_chat(base, file);
  template_.emplace(tokenizer_, file, options.chat_date);
  for (const auto& [name, source] : tokenizer_.chat_templates()) template_source_ += source;
}

std::vector<Example> ExampleEncoder::encode(const Conversation& conversation) {
  const std::vector<Message>& turns = conversation.messages;
  if (!conversation.is_wanted) return {};
  if (template_)
    return template_->examples(turns, conversation.tools, conversation.variables, train_on_);
  if (!conversation.is_plain_pair) {
    reject(
        "it is a chat, and the first record is a plain prompt and completion, which a model "
        "with no chat template takes as they are; --chat-template FILE makes chats of both");
  }
  if (!turns[1].scored && train_on_ != TrainOn::kAll) return {};
  return {plain_.encode(turns[0].content.value_or(""), turns[1].content.value_or(""), train_on_)};
}

}  // namespace kiln
