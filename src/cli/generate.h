#pragma once

#include "cli/generation_flags.h"

namespace kiln::cli {

struct GenerateFlags {
  std::string model, prompt, prompt_file, prompts;
  std::vector<std::string> prompt_ids;
  TextSettings text;
  bool chat = false;
  std::string system, chat_template;
  lm::AnswerSettings answer;
  int64_t samples = 1;
  std::optional<int64_t> logprobs;
  BatchLimits limits;
  bool no_stop = false;
  bool no_cache = false;
  bool no_graph = false;
  ComputeFlags compute;

  /// Whether they ask for something that plain generation lacks, and so need the batching engine.
  [[nodiscard]] bool needs_requests() const {
    return !answer.stop.empty() || answer.min_p > 0 ||
           request_for({}, answer).sampler.has_penalty() || logprobs || limits.cache_mib;
  }
};

/// `kiln generate --prompts`.
void generate_for_file(const GenerateFlags& flags);

/// Prints the samples for one prompt, each after `opening`.
void generate_samples(const GenerateFlags& flags, const ModelSource& model,
                      const Tokenizer& tokenizer, const CompletionRequest& request,
                      const std::string& opening);

}  // namespace kiln::cli
