// What `kiln generate` does alike for one prompt and for a file of them.

#include <algorithm>

#include "cli/generate.h"
#include "infer/chat_request.h"

namespace kiln::cli {

RequestMaker::RequestMaker(const GenerateFlags& flags, const Tokenizer& tokenizer,
                           const Config& config)
    : flags_(flags),
      tokenizer_(tokenizer),
      context_(config.context),
      vocab_(config.vocab),
      defaults_(checked_sampling_defaults(tokenizer, kDefaultTemperature,
                                          flags.ignore_generation_config)),
      schema_(flags.schema_file, tokenizer) {}

CompletionRequest RequestMaker::for_chat(std::vector<Message> messages, const jinja::Value& tools,
                                         const jinja::Value& record) {
  if (flags_.slide) reject("--slide does not go with a chat, which would lose its system prompt");
  if (flags_.text.reading.special_tokens)
    reject("--special-tokens does not go with a chat, where a message stays text");
  add_default_system(messages, flags_.system);
  if (!chat_) chat_ = flags_.open_chat_template(tokenizer_);
  const jinja::Value variables = template_variables(flags_.chat_template_kwargs, record);
  return for_prompt({.tokens = chat_->prompt(messages, tools, variables),
                     .stop_tokens = chat_->stop_tokens(),
                     .is_chat = true});
}

CompletionRequest RequestMaker::for_text(std::string_view text) {
  return for_ids(tokenizer_.encode_prompt(text, !flags_.no_special_tokens));
}

CompletionRequest RequestMaker::for_ids(std::vector<int32_t> ids) {
  if (!flags_.system.empty()) reject("--system needs --chat");
  if (!flags_.chat_template.empty()) reject("--chat-template needs --chat");
  if (!flags_.chat_template_kwargs.empty()) reject("--chat-template-kwargs needs --chat");
  return for_prompt({std::move(ids), tokenizer_.stop_tokens()});
}

CompletionRequest RequestMaker::for_prompt(const lm::Prompt& prompt) {
  // The generator would refuse these too, but only once the weights have loaded.
  if (const int32_t id = std::ranges::max(prompt.tokens); id >= vocab_) {
    reject(
        "the prompt has the id {}, and the model's vocabulary ends at {}; is --tokenizer the "
        "model's?",
        id, vocab_ - 1);
  }
  if (std::ssize(prompt.tokens) > context_ && !flags_.slide) {
    reject("{}{}", PromptTooLong(std::ssize(prompt.tokens), context_).what(),
           prompt.is_chat ? "" : "; --slide would drop its start");
  }
  CompletionRequest request = request_for(prompt, flags_.answer, defaults_);
  if (flags_.no_stop) request.stop_tokens.clear();
  if ((flags_.slide || flags_.no_cache) && !prompt.is_chat && !flags_.answer.max_tokens)
    request.max_tokens = kUsualContinuation;
  request.logprobs = flags_.logprobs;
  request.slides = flags_.slide;
  schema_.constrain(request, prompt.is_chat && chat_ ? &*chat_ : nullptr);
  return request;
}

void add_samples(CompletionRequest request, int64_t samples,
                 std::vector<CompletionRequest>& requests) {
  for (int64_t i = 0; i < samples; ++i, ++request.sampler.sample) requests.push_back(request);
}

Json answer_json(const CompletionPart& answer, bool with_logprobs) {
  Json json{{"text", answer.text},
            {"tokens", Json::array()},
            {"finish_reason", finish_reason(answer.finish)}};
  for (const ScoredToken& token : answer.tokens) {
    json["tokens"].push_back(token.id);
    if (!with_logprobs) continue;
    json["logprobs"].push_back(token.logprob);
    json["top_logprobs"].push_back(token.likeliest);
  }
  return json;
}

Json with_samples(const Json& samples) {
  Json json = samples[0];
  json["samples"] = samples;
  return json;
}

}  // namespace kiln::cli
