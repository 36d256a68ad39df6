#pragma once

#include "cli/generation_flags.h"
#include "system/json.h"

namespace kiln::cli {

struct GenerateFlags : ModelFlags {
  std::string prompt, prompt_file, prompts, out;
  std::vector<std::string> prompt_ids, prompt_fields, ignored_fields;
  bool chat = false;
  std::string system;
  lm::AnswerSettings answer;
  std::string schema_file;
  int64_t samples = 1;
  std::optional<int64_t> logprobs;
  BatchLimits limits;
  bool no_stop = false;
  bool slide = false;
  bool no_cache = false;
  bool no_graph = false;
  ComputeFlags compute;
};

/// Makes the requests of `kiln generate` by its flags, for one prompt or for a file of them.
class RequestMaker {
 public:
  /// The flags must outlive it.
  RequestMaker(const GenerateFlags& flags, const Tokenizer& tokenizer, const Config& config);

  /// `record` has the `chat_template_kwargs` and `enable_thinking` of a line of --prompts.
  [[nodiscard]] CompletionRequest for_chat(std::vector<Message> messages,
                                           const jinja::Value& tools = {},
                                           const jinja::Value& record = {});
  [[nodiscard]] CompletionRequest for_text(std::string_view text);
  [[nodiscard]] CompletionRequest for_ids(std::vector<int32_t> ids);

  [[nodiscard]] const SamplingDefaults& defaults() const { return defaults_; }

 private:
  [[nodiscard]] CompletionRequest for_prompt(const lm::Prompt& prompt);

  const GenerateFlags& flags_;
  Tokenizer tokenizer_;
  int64_t context_, vocab_;
  SamplingDefaults defaults_;
  std::optional<ChatTemplate> chat_;
  AnswerSchema schema_;
};

/// Appends the request once for each sample, each time with other draws.
void add_samples(CompletionRequest request, int64_t samples,
                 std::vector<CompletionRequest>& requests);

[[nodiscard]] Json answer_json(const CompletionPart& answer, bool with_logprobs);
/// The first of a list of answers, with all of them under `samples`.
[[nodiscard]] Json with_samples(const Json& samples);

/// `kiln generate --prompts`.
void generate_for_file(const GenerateFlags& flags);

}  // namespace kiln::cli
