#include "api/access.h"
#include "core/check.h"
#include "infer/chat_request.h"
#include "settings/text_settings.h"
#include "system/log.h"
#include "system/utf8.h"
#include "tokenizer/chat_template.h"
#include "tokenizer/jinja/parse_json.h"

namespace kiln::lm {

void set_log(std::function<void(std::string_view)> listener) { log_to(std::move(listener)); }

Tokenizer::Tokenizer(std::shared_ptr<const State> state) : state_(std::move(state)) {}

Tokenizer::Tokenizer(const std::string& spec)
    : Tokenizer(Access::tokenizer(TextSettings{spec}.named_tokenizer(TokenizerUse::kEncoding))) {}

Tokenizer Access::tokenizer(const kiln::Tokenizer& tokenizer) {
  return Tokenizer(std::make_shared<Tokenizer::State>(Tokenizer::State{tokenizer}));
}

Tokenizer Tokenizer::with_chat_template(const std::string& file) const {
  return Tokenizer(
      std::make_shared<State>(State{state_->tokenizer, file, state_->template_kwargs}));
}

Tokenizer Tokenizer::with_chat_template_kwargs(const std::string& json) const {
  std::ignore = template_variables(json);
  return Tokenizer(std::make_shared<State>(State{state_->tokenizer, state_->template_file, json}));
}

int64_t Tokenizer::vocab_size() const { return state_->tokenizer.vocab(); }

std::vector<int32_t> Tokenizer::encode(std::string_view text) const {
  require_utf8(text, "the text");
  std::vector<int32_t> ids;
  state_->tokenizer.encoder(false, "the text").encode(text, ids);
  return ids;
}

std::string Tokenizer::decode(std::span<const int32_t> tokens) const {
  for (const int32_t id : tokens) {
    if (id < 0 || id >= vocab_size())
      reject("there is no token {}; the vocabulary ends at {}", id, vocab_size() - 1);
  }
  TextDecoder decoder(state_->tokenizer);
  const std::string text = decoder.push(tokens);
  return text + decoder.finish();
}

Prompt Tokenizer::text_prompt(std::string_view text, bool special_tokens) const {
  require_utf8(text, "the text");
  return {state_->tokenizer.encode_prompt(text, special_tokens), state_->tokenizer.stop_tokens()};
}

Prompt Tokenizer::chat_prompt(const std::vector<Message>& messages) const {
  if (messages.empty()) reject("the chat has no messages");
  std::vector<kiln::Message> chat;
  for (const auto& [role, content] : messages) {
    require_utf8(content, "the text");
    chat.push_back({role_named(role), content});
  }
  ChatTemplate rules(state_->tokenizer, state_->template_file);
  return {.tokens = rules.prompt(chat, {}, template_variables(state_->template_kwargs)),
          .stop_tokens = rules.stop_tokens(),
          .is_chat = true};
}

Prompt Tokenizer::chat_prompt_from_json(std::string_view json) const {
  require_utf8(json, "the chat");
  const jinja::Value request = jinja::parse_json(json);
  if (!request.is(jinja::Kind::kDict))
    reject("the chat is {}, expected an object", request.described());
  ChatTemplate rules(state_->tokenizer, state_->template_file);
  return {.tokens = rules.prompt(read_chat(request["messages"], request["system"]),
                                 read_tools(request["tools"]),
                                 template_variables(state_->template_kwargs, request)),
          .stop_tokens = rules.stop_tokens(),
          .is_chat = true};
}

Model::Model(const std::string& spec, const std::string& tokenizer, const std::string& base) {
  ModelSource source(spec, base);
  const kiln::Tokenizer own =
      TextSettings{tokenizer}.tokenizer_for(source, TokenizerUse::kEncoding);
  state_ = std::make_shared<State>(State{source, own});
}

Tokenizer Model::tokenizer() const { return Access::tokenizer(state_->tokenizer); }
int64_t Model::parameter_count() const { return state_->source.config().parameter_count(); }
int64_t Model::context_length() const { return state_->source.config().context; }

}  // namespace kiln::lm
