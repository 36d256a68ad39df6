#pragma once

// The requests of OpenAI's interface, and its short answers.

#include "infer/request_json.h"
#include "serve/answer_grammar.h"
#include "serve/http_error.h"

namespace kiln::serve {

enum class Route : uint8_t { kCompletions, kChat };

/// The temperature of a request that has none, for a model that names none.
inline constexpr float kOpenAiTemperature = 1;

/// What turns a request's text into tokens. Threads may share it.
struct ServedModel {
  std::string name;
  Tokenizer tokenizer;
  SamplingDefaults sampling{kOpenAiTemperature};
  bool special_tokens = true;  ///< A plain prompt that spells a special token gets that token.
  std::optional<ChatTemplate> chat{};
  const CallFormat* call_format = nullptr;  ///< That of `chat`.
  std::optional<CallSyntax> call_syntax{};
  std::string chat_template_kwargs{};  ///< As JSON. A request's own come on top of these.
  int64_t context = 0;
  /// For plain prompts and for chats, whose stop tokens differ.
  std::map<Route, GrammarCompiler> grammars{};
  int32_t adapter = 0;  ///< As in CompletionRequest.
};

/// The model, and then each adapter on it.
using ServedModels = std::vector<ServedModel>;

struct ApiRequest {
  const ServedModel* model = nullptr;
  Route route{};
  CompletionRequest settings{};  ///< What all choices share, which is all but the prompt.
  std::vector<std::vector<int32_t>> prompts{};
  int64_t samples = 1;  ///< The choices for each prompt.
  ReplyFormat reply{};
  bool stream = false;
  bool include_usage = false;
  bool echo = false;

  [[nodiscard]] int64_t choices() const { return std::ssize(prompts) * samples; }
  [[nodiscard]] const std::vector<int32_t>& prompt_of(std::size_t choice) const {
    return prompts[choice / samples];
  }
  [[nodiscard]] CompletionRequest choice(int64_t index) const;
  /// Each prompt counts once.
  [[nodiscard]] int64_t prompt_tokens() const;
};

/// Throws an InputError for a request that is not valid, or that asks for what kiln lacks. Its
/// `model` may have any value while there is only one.
[[nodiscard]] ApiRequest parse_request(std::string_view body, Route route,
                                       const ServedModels& models);

[[nodiscard]] std::string error_body(const HttpError& error);
[[nodiscard]] std::string models_body(const ServedModels& models);
/// Throws an HttpError unless `id` is a model's name.
[[nodiscard]] std::string model_body(const ServedModels& models, const std::string& id);

}  // namespace kiln::serve
