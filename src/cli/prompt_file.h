#pragma once

#include "cli/generate.h"

namespace kiln::cli {

struct PromptRecord {
  CompletionRequest request;
  std::string place{};
  /// Each field that is not ignored, with its value as JSON.
  std::vector<std::pair<std::string, std::string>> fields{};
};

/// Reads all of --prompts. Each record's request leaves room for --samples draws of its own.
[[nodiscard]] std::vector<PromptRecord> read_prompt_file(const GenerateFlags& flags,
                                                         const Tokenizer& tokenizer,
                                                         const Config& config);

}  // namespace kiln::cli
