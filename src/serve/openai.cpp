#include "serve/openai.h"

#include <ctime>
#include <random>

namespace kiln::serve {
namespace {

constexpr int64_t kMostChoices = 128;
constexpr int64_t kMostLogprobs = 20;

std::vector<int32_t> prompt_from(const ParsedJson& prompt, const ServedModel& model) {
  if (prompt.is_string())
    return model.tokenizer.encode_prompt(prompt.get<std::string>(), model.special_tokens);
  if (!prompt.is_array())
    reject("prompt is {}, expected a string or a list of ids", excerpt(prompt));
  std::vector<int32_t> ids;
  for (const ParsedJson& id : prompt)
    ids.push_back(
        static_cast<int32_t>(whole_number(id, 0, INT32_MAX, "the request", "an id in prompt")));
  return ids;
}

/// A prompt is a string or a list of ids, and a request may have a list of prompts.
std::vector<std::vector<int32_t>> plain_prompts(const ParsedJson& json, const ServedModel& model) {
  const ParsedJson* prompt = given_field(json, "prompt");
  if (prompt == nullptr) reject("prompt is missing");
  if (!prompt->is_array() || prompt->empty() || prompt->front().is_number())
    return {prompt_from(*prompt, model)};
  if (std::ssize(*prompt) > kMostChoices)
    reject("there are {} prompts, and the limit is {}", prompt->size(), kMostChoices);
  std::vector<std::vector<int32_t>> prompts;
  for (const ParsedJson& each : *prompt) prompts.push_back(prompt_from(each, model));
  return prompts;
}

std::vector<int32_t> chat_prompt(const ParsedJson& json, const ServedModel& model) {
  if (!model.chat)
    reject(
        "the model has no chat template; use /v1/completions, or start the server with "
        "--chat-template");
  const ParsedJson* messages = given_field(json, "messages");
  if (messages == nullptr || !messages->is_array()) reject("messages must be a list");
  return ChatTemplate(*model.chat).prompt(messages_in(*messages));
}

std::optional<int64_t> chat_logprobs(const ParsedJson& json) {
  const int64_t likeliest = whole_field(json, "top_logprobs", 0, kMostLogprobs).value_or(0);
  if (flag_field(json, "logprobs")) return likeliest;
  if (likeliest > 0) reject("top_logprobs needs logprobs");
  return std::nullopt;
}

}  // namespace

ApiRequest parse_request(std::string_view body, Route route, const ServedModel& model) {
  constexpr int64_t kUsualCompletion = 16;  // As OpenAI has it. A chat goes on until it stops.
  const ParsedJson json = parse_json_object(body, "the request");
  const bool is_chat = route == Route::kChat;
  ApiRequest request{
      .route = route, .stream = flag_field(json, "stream"), .echo = flag_field(json, "echo")};
  if (request.echo && is_chat) reject("echo is only for /v1/completions");
  if (const ParsedJson* options = given_field(json, "stream_options"))
    request.include_usage = flag_field(*options, "include_usage");

  CompletionRequest common{.max_tokens = is_chat ? INT32_MAX : kUsualCompletion,
                           .stop_tokens = is_chat && model.chat ? model.chat->stop_tokens()
                                                                : model.tokenizer.stop_tokens()};
  std::random_device entropy;
  common.sampler.seed = uint64_t{entropy()} << 32U | entropy();
  read_request_settings(json, common);
  common.logprobs = is_chat ? chat_logprobs(json) : whole_field(json, "logprobs", 0, kMostLogprobs);
  common.scores_prompt = request.echo && common.logprobs;

  const auto prompts = is_chat ? std::vector<std::vector<int32_t>>{chat_prompt(json, model)}
                               : plain_prompts(json, model);
  const int64_t samples = whole_field(json, "n", 1, kMostChoices / std::ssize(prompts)).value_or(1);
  for (const std::vector<int32_t>& prompt : prompts) {
    request.prompt_tokens += std::ssize(prompt);
    common.prompt = prompt;
    for (int64_t sample = 0; sample < samples; ++sample) {
      common.sampler.sample = std::ssize(request.choices);
      request.choices.push_back(common);
    }
  }
  return request;
}

std::string error_body(int status, const std::string& message) {
  constexpr int kUnauthorized = 401;
  return to_line({{"error",
                   {{"message", message},
                    {"type", status >= 500 ? "server_error" : "invalid_request_error"},
                    {"param", nullptr},
                    {"code", status == kUnauthorized ? Json("invalid_api_key") : Json()}}}});
}

std::string models_body(const ServedModel& model) {
  static const std::time_t started = std::time(nullptr);
  const Json entry{
      {"id", model.name}, {"object", "model"}, {"created", started}, {"owned_by", "kiln"}};
  return to_line({{"object", "list"}, {"data", Json::array({entry})}});
}

}  // namespace kiln::serve
