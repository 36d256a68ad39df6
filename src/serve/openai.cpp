#include "serve/openai.h"

#include <ctime>
#include <random>

#include <algorithm>
#include "infer/chat_request.h"
#include "tokenizer/jinja/parse_json.h"

namespace kiln::serve {
namespace {

constexpr int64_t kMostChoices = 128;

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
  for (const char* name : {"system", "tools", "chat_template_kwargs", "enable_thinking"}) {
    const ParsedJson* field = given_field(json, name);
    if (field != nullptr && !field->empty()) reject("{} is only for /v1/chat/completions", name);
  }
  if (!prompt->is_array() || prompt->empty() || prompt->front().is_number())
    return {prompt_from(*prompt, model)};
  if (std::ssize(*prompt) > kMostChoices)
    reject("there are {} prompts, and the limit is {}", prompt->size(), kMostChoices);
  std::vector<std::vector<int32_t>> prompts;
  for (const ParsedJson& each : *prompt) prompts.push_back(prompt_from(each, model));
  return prompts;
}

/// Sets the prompt, and how its answers are read. A model whose calls kiln cannot read is not shown
/// the `tools`, since it would write a call as text.
void read_chat_request(const jinja::Value& body, const ServedModel& model, ApiRequest& request) {
  if (!model.chat)
    reject(
        "the model has no chat template; use /v1/completions, or start the server with "
        "--chat-template");
  if (!body["messages"].is_list()) reject("messages must be a list");
  const bool may_call = model.call_format != nullptr && body["tool_choice"].bytes() != "none";
  const jinja::Value tools = may_call ? read_tools(body["tools"]) : jinja::Value();
  OfferedTools offered = offered_tools(tools);
  request.prompts.push_back(ChatTemplate(*model.chat)
                                .prompt(read_chat(body["messages"], body["system"]), tools,
                                        template_variables(model.chat_template_kwargs, body)));
  request.reply = ReplyFormat::after(request.prompts[0], *model.chat, model.tokenizer);
  request.reply.calls = offered.empty() ? nullptr : model.call_format;
  request.reply.tools = std::move(offered);
}

std::optional<int64_t> chat_logprobs(const ParsedJson& json) {
  const int64_t likeliest = whole_field(json, "top_logprobs", 0, kMostLogprobs).value_or(0);
  if (flag_field(json, "logprobs")) return likeliest;
  if (likeliest > 0) reject("top_logprobs needs logprobs");
  return std::nullopt;
}

/// Each log-probability takes a few hundred bytes as JSON, and an answer is built in memory.
void check_logprob_count(const ApiRequest& request, int64_t context) {
  constexpr int64_t kMostInAnswer = int64_t{1} << 22;
  const CompletionRequest& settings = request.settings;
  if (!settings.logprobs) return;
  const int64_t tokens = request.choices() * std::min(settings.max_tokens, context) +
                         (settings.scores_prompt ? request.samples * request.prompt_tokens() : 0);
  if (const int64_t count = tokens * (*settings.logprobs + 1); count > kMostInAnswer) {
    reject(
        "the answer could have {} log-probabilities, and the limit is {}; lower max_tokens, n or "
        "the number of prompts",
        count, kMostInAnswer);
  }
}

/// A call that is demanded is held to its tool's schema where that can be done. Only a strict tool
/// is promised that, so the others' schemas are dropped if one of them is refused.
ConstraintFactory constraint_for(Demands demands, const ApiRequest& request) {
  const auto compile = [&] {
    const std::optional<GrammarSource> grammar =
        answer_grammar(demands, request.reply, request.model->call_syntax);
    return grammar ? request.model->grammars.at(request.route).compile(*grammar) : nullptr;
  };
  if (!demands.must_call) return compile();
  try {
    demands.all_are_strict = true;
    return compile();
  } catch (const InputError&) {
    demands.all_are_strict = false;
    return compile();
  }
}

const ServedModel& model_named(const std::string& name, const ServedModels& models) {
  const auto found = std::ranges::find(models, name, &ServedModel::name);
  if (found == models.end())
    throw HttpError(
        Status::kNotFound,
        fmt::format("there is no model {}; /v1/models lists the names", excerpt(ParsedJson(name))),
        "model_not_found");
  return *found;
}

const ServedModel& chosen_model(const ParsedJson& json, const ServedModels& models) {
  if (models.size() == 1) return models.front();
  const ParsedJson* name = given_field(json, "model");
  if (name == nullptr || !name->is_string())
    reject("model must be a string with one of the names that /v1/models lists");
  return model_named(*name, models);
}

/// An application that serves many people names each in one of OpenAI's fields, and that keeps
/// their prompts apart as vLLM's `cache_salt` does. It is empty if the request has none of these.
std::string cache_salt(const ParsedJson& json) {
  constexpr std::size_t kLongest = 1024;
  std::string salt;
  for (const char* name : {"cache_salt", "user", "safety_identifier"}) {
    const ParsedJson* field = given_field(json, name);
    const std::string text = field == nullptr ? "" : field->dump();
    if (text.empty() || text == R"("")") continue;
    if (text.size() > kLongest) reject("{} is longer than {} bytes", name, kLongest);
    salt += name + text;
  }
  return salt;
}

Json model_json(const ServedModel& model) {
  static const std::time_t started = std::time(nullptr);
  return {{"id", model.name},
          {"object", "model"},
          {"created", started},
          {"owned_by", "kiln"},
          {"max_model_len", model.context}};
}

}  // namespace

CompletionRequest ApiRequest::choice(int64_t index) const {
  CompletionRequest request = settings;
  request.prompt = prompt_of(index);
  request.sampler.sample = index;
  return request;
}

int64_t ApiRequest::prompt_tokens() const {
  int64_t tokens = 0;
  for (const std::vector<int32_t>& prompt : prompts) tokens += std::ssize(prompt);
  return tokens;
}

ApiRequest parse_request(std::string_view body, Route route, const ServedModels& models) {
  constexpr int64_t kUsualCompletion = 16;  // As OpenAI has it. A chat goes on until it stops.
  ParsedJson json = parse_json_object(body, "the request");
  const ServedModel& model = chosen_model(json, models);
  const bool is_chat = route == Route::kChat;
  ApiRequest request{.model = &model,
                     .route = route,
                     .stream = flag_field(json, "stream"),
                     .echo = flag_field(json, "echo")};
  if (request.echo && is_chat) reject("echo is only for /v1/completions");
  if (const ParsedJson* options = given_field(json, "stream_options"))
    request.include_usage = flag_field(*options, "include_usage");

  // These two are read with their keys in order, from `ordered`.
  const bool has_demands = json.erase("response_format") + json.erase("tool_choice") > 0;
  const jinja::Value ordered = is_chat || has_demands ? jinja::parse_json(body) : jinja::Value();
  const Demands demands = read_demands(ordered);

  CompletionRequest& settings = request.settings;
  settings.max_tokens = is_chat ? kNoTokenLimit : kUsualCompletion;
  settings.stop_tokens =
      is_chat && model.chat ? model.chat->stop_tokens() : model.tokenizer.stop_tokens();
  settings.adapter = model.adapter;
  settings.cache_salt = cache_salt(json);
  std::random_device entropy;
  settings.sampler.seed = uint64_t{entropy()} << 32U | entropy();
  read_request_settings(json, model.sampling, {}, settings);
  settings.logprobs =
      is_chat ? chat_logprobs(json) : whole_field(json, "logprobs", 0, kMostLogprobs);
  settings.scores_prompt = request.echo && settings.logprobs;

  if (is_chat) {
    read_chat_request(ordered, model, request);
    request.reply.takes_one_call = given_field(json, "parallel_tool_calls") != nullptr &&
                                   !flag_field(json, "parallel_tool_calls");
  } else {
    request.prompts = plain_prompts(json, model);
  }
  request.samples =
      whole_field(json, "n", 1, kMostChoices / std::ssize(request.prompts)).value_or(1);
  check_logprob_count(request, model.context);
  settings.constraint = constraint_for(demands, request);
  return request;
}

std::string error_body(const HttpError& error) {
  return to_line(
      {{"error",
        {{"message", error.what()},
         {"type", error.status >= Status::kServerError ? "server_error" : "invalid_request_error"},
         {"param", nullptr},
         {"code", error.code.empty() ? Json() : Json(error.code)}}}});
}

std::string models_body(const ServedModels& models) {
  Json list = Json::array();
  for (const ServedModel& model : models) list.push_back(model_json(model));
  return to_line({{"object", "list"}, {"data", list}});
}

std::string model_body(const ServedModels& models, const std::string& id) {
  return to_line(model_json(model_named(id, models)));
}

}  // namespace kiln::serve
