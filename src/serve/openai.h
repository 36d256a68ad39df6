#pragma once

// The requests of OpenAI's interface, and its short answers.

#include "infer/request_json.h"
#include "tokenizer/chat_template.h"

namespace kiln::serve {

enum class Route : uint8_t { kCompletions, kChat };

/// What turns a request's text into tokens. Threads may share it.
struct ServedModel {
  std::string name;
  Tokenizer tokenizer;
  std::optional<ChatTemplate> chat{};
  bool special_tokens = false;  ///< A plain prompt that spells a special token gets that token.
};

struct ApiRequest {
  Route route{};
  std::vector<CompletionRequest> choices{};  ///< `n` for each prompt.
  int64_t prompt_tokens = 0;                 ///< Each prompt counts once.
  bool stream = false;
  bool include_usage = false;
  bool echo = false;
};

/// Throws an InputError for a request that is not valid, or that asks for what kiln lacks.
[[nodiscard]] ApiRequest parse_request(std::string_view body, Route route,
                                       const ServedModel& model);

[[nodiscard]] std::string error_body(int status, const std::string& message);
[[nodiscard]] std::string models_body(const ServedModel& model);

}  // namespace kiln::serve
