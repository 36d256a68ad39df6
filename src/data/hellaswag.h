#pragma once

#include <vector>

#include "model/config.h"
#include "tokenizer/tokenizer.h"

namespace kiln {

/// A context with several endings, of which one is right.
struct Question {
  std::vector<int32_t> context;
  std::vector<std::vector<int32_t>> endings;
  int64_t label = 0;
};

/// Whether the file is llm.c's, and so needs no tokenizer.
[[nodiscard]] bool is_tokenized_hellaswag(const Path& path);

/// Reads records of multiple-choice questions, or llm.c's file of HellaSwag, and checks each
/// against the model. A question that does not fit is rejected, but HellaSwag's loses its start.
[[nodiscard]] std::vector<Question> read_hellaswag(const Path& path, const Tokenizer& tokenizer,
                                                   const Config& config);

/// Their number and a checksum, for ranks to compare.
[[nodiscard]] std::string identity_of(const std::vector<Question>& questions);

}  // namespace kiln
