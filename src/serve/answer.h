#pragma once

#include "serve/openai.h"

namespace kiln::serve {

/// A request's tokens so far. Each prompt counts once.
struct Usage {
  int64_t prompt = 0, cached = 0, completion = 0;
};

/// Formats the answer to one request, as server-sent events or as one object.
class Answer {
 public:
  /// The request must outlive the answer.
  explicit Answer(const ApiRequest& request);

  /// Takes what a choice has gained. Returns the bytes to send now, which are none unless the
  /// answer is streamed.
  [[nodiscard]] std::string add(std::size_t choice, const CompletionPart& part);
  [[nodiscard]] bool is_complete() const { return unfinished_ == 0; }
  [[nodiscard]] const Usage& usage() const { return usage_; }
  /// Returns the rest.
  [[nodiscard]] std::string finish();

 private:
  struct Choice {
    ReplySplitter reply;

    CompletionPart whole{};  ///< All so far, unless it is streamed.
    bool has_begun = false;
    int64_t characters = 0;  ///< Of the tokens whose log-probabilities have been given.
  };

  [[nodiscard]] Json choice_json(std::size_t index, const CompletionPart& part);
  [[nodiscard]] Json plain_logprobs(std::size_t index, const CompletionPart& part);
  [[nodiscard]] Json envelope(Json choices) const;

  const ApiRequest& request_;
  const ServedModel& model_;
  std::string id_;
  int64_t created_;
  std::vector<Choice> choices_;
  std::size_t unfinished_;
  Usage usage_;
};

}  // namespace kiln::serve
