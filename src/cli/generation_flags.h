#pragma once

// What the commands that generate text share.

#include "cli/flags.h"
#include "infer/batch_generator.h"
#include "tokenizer/chat_template.h"

namespace kiln::cli {

/// What `generate` and `chat` ask of each answer.
struct AnswerFlags {
  int64_t max_tokens = 128;
  SamplerSettings sampler{{0.8F}};
  int64_t seed = 0;
  std::vector<std::string> stop;

  void declare(Command& command);
  [[nodiscard]] CompletionRequest request(std::vector<int32_t> prompt,
                                          std::vector<int32_t> stop_tokens, int64_t sample) const;
};

void declare_batch_limits(Command& command, BatchLimits& limits);

/// The template in `file`, or else the tokenizer's.
[[nodiscard]] ChatTemplate open_chat_template(const Tokenizer& tokenizer, const std::string& file);
/// With a system prompt, the chat's first message.
[[nodiscard]] std::vector<Message> opening_messages(const std::string& system);

/// Prints a completion's text as it comes, and returns all of it. It ends early if `should_stop`
/// says so.
CompletionPart stream_completion(BatchGenerator& generator, const Tokenizer& tokenizer,
                                 const CompletionRequest& request,
                                 const std::function<bool()>& should_stop = {});

}  // namespace kiln::cli
