#include "serve/answer.h"

#include <algorithm>
#include <ctime>
#include <random>

namespace kiln::serve {
namespace {

std::string event(const Json& json) { return fmt::format("data: {}\n\n", to_line(json)); }

/// A token that is only part of a character is spelled as OpenAI does, so that no two look alike.
std::string token_text(const Tokenizer& tokenizer, int32_t id) {
  const std::string bytes = tokenizer.decode({&id, 1});
  return utf8_length(bytes) == bytes.size() ? bytes : "bytes:" + escaped(bytes);
}

Json chat_token(const Tokenizer& tokenizer, int32_t id, double logprob) {
  const std::string bytes = tokenizer.decode({&id, 1});
  return {{"token", token_text(tokenizer, id)},
          {"logprob", logprob},
          {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
}

Json chat_logprobs_json(const Tokenizer& tokenizer, const CompletionPart& part) {
  Json content = Json::array();
  for (const ScoredToken& token : part.tokens) {
    Json entry = chat_token(tokenizer, token.id, token.logprob);
    Json& likeliest = entry["top_logprobs"] = Json::array();
    for (const auto& [id, logprob] : token.likeliest)
      likeliest.push_back(chat_token(tokenizer, id, logprob));
    content.push_back(std::move(entry));
  }
  return {{"content", content}};
}

/// Nine letters and digits, since Mistral's templates take no other id back.
std::string new_call_id() {
  std::random_device entropy;
  return fmt::format("{:08x}{:x}", entropy(), entropy() % 16);
}

void add_reply(const ReplyPart& reply, bool is_streamed, Json& message) {
  const bool has_only_calls = !is_streamed && !reply.calls.empty() && reply.content.empty();
  message["content"] = has_only_calls ? Json() : Json(reply.content);
  if (!reply.reasoning.empty()) message["reasoning_content"] = reply.reasoning;
  for (const ToolCall& call : reply.calls) {
    Json& calls = message["tool_calls"];
    Json entry{{"id", new_call_id()},
               {"type", "function"},
               {"function", {{"name", call.name}, {"arguments", call.arguments}}}};
    if (is_streamed) entry["index"] = calls.size();
    calls.push_back(std::move(entry));
  }
}

/// Without the start token, which the client did not send as text.
std::string text_of(std::span<const int32_t> prompt, const Tokenizer& tokenizer) {
  TextDecoder decoder(tokenizer);
  const std::string text =
      decoder.push(prompt.subspan(prompt[0] == tokenizer.document_start() ? 1 : 0));
  return text + decoder.finish();
}

}  // namespace

Answer::Answer(const ApiRequest& request)
    : request_(request),
      model_(*request.model),
      created_(std::time(nullptr)),
      choices_(request.choices(), Choice{ReplySplitter(request.reply)}),
      unfinished_(choices_.size()),
      usage_{.prompt = request.prompt_tokens()} {
  std::random_device entropy;
  id_ = fmt::format("{}-{:08x}{:08x}", request.route == Route::kChat ? "chatcmpl" : "cmpl",
                    entropy(), entropy());
}

Json Answer::plain_logprobs(std::size_t index, const CompletionPart& part) {
  Choice& choice = choices_[index];
  Json lists{{"tokens", Json::array()},
             {"token_logprobs", Json::array()},
             {"top_logprobs", Json::array()},
             {"text_offset", Json::array()}};
  const auto add_token = [&](const ScoredToken& token, bool is_scored) {
    Json likeliest = Json::object();
    for (const auto& [id, logprob] : token.likeliest)
      likeliest[token_text(model_.tokenizer, id)] = logprob;
    likeliest[token_text(model_.tokenizer, token.id)] = token.logprob;
    lists["tokens"].push_back(token_text(model_.tokenizer, token.id));
    lists["token_logprobs"].push_back(is_scored ? Json(token.logprob) : Json());
    lists["top_logprobs"].push_back(is_scored ? likeliest : Json());
    lists["text_offset"].push_back(choice.characters);
    choice.characters += std::ranges::count_if(model_.tokenizer.decode({&token.id, 1}),
                                               std::not_fn(is_continuation));
  };
  // Nothing comes before the prompt's first token, so it has no probability.
  if (request_.echo && !choice.has_begun) add_token({request_.prompt_of(index)[0]}, false);
  for (const ScoredToken& token : part.prompt_scores) add_token(token, true);
  for (const ScoredToken& token : part.tokens) add_token(token, true);
  return lists;
}

Json Answer::choice_json(std::size_t index, const CompletionPart& part) {
  const CompletionRequest& asked = request_.settings;
  const bool is_first = !choices_[index].has_begun;
  const bool is_last = part.finish != Finish::kNo;
  Json json{{"index", index},
            {"finish_reason", is_last ? Json(finish_reason(part.finish)) : Json()}};

  if (request_.route == Route::kChat) {
    const ReplyPart reply = choices_[index].reply.push(part.text, is_last);
    if (!reply.calls.empty() && part.finish == Finish::kStop) json["finish_reason"] = "tool_calls";
    Json& message = json[request_.stream ? "delta" : "message"];
    if (is_first) message["role"] = "assistant";
    add_reply(reply, request_.stream, message);

    json["logprobs"] = asked.logprobs ? chat_logprobs_json(model_.tokenizer, part) : Json();
  } else {
    json["text"] =
        (request_.echo && is_first ? text_of(request_.prompt_of(index), model_.tokenizer) : "") +
        part.text;
    json["logprobs"] = asked.logprobs ? plain_logprobs(index, part) : Json();
  }

  choices_[index].has_begun = true;
  return json;
}

Json Answer::envelope(Json choices) const {
  const char* chat_object = request_.stream ? "chat.completion.chunk" : "chat.completion";
  return {{"id", id_},
          {"object", request_.route == Route::kChat ? chat_object : "text_completion"},
          {"created", created_},
          {"model", model_.name},
          {"choices", std::move(choices)}};
}

std::string Answer::add(std::size_t choice, const CompletionPart& part) {
  if (part.is_empty()) return "";
  usage_.completion += std::ssize(part.tokens);
  if (choice % request_.samples == 0) usage_.cached += part.cached_tokens;
  if (part.finish != Finish::kNo) --unfinished_;
  if (request_.stream) return event(envelope(Json::array({choice_json(choice, part)})));
  choices_[choice].whole.append(part);
  return "";
}

std::string Answer::finish() {
  Json choices = Json::array();
  for (std::size_t i = 0; i < choices_.size() && !request_.stream; ++i)
    choices.push_back(choice_json(i, choices_[i].whole));
  Json json = envelope(std::move(choices));
  json["usage"] = {{"prompt_tokens", usage_.prompt},
                   {"completion_tokens", usage_.completion},
                   {"total_tokens", usage_.prompt + usage_.completion},
                   {"prompt_tokens_details", {{"cached_tokens", usage_.cached}}}};
  if (!request_.stream) return to_line(json);
  return (request_.include_usage ? event(json) : "") + "data: [DONE]\n\n";
}

}  // namespace kiln::serve
