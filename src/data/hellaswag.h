#pragma once

#include <array>
#include <vector>

#include "model/config.h"
#include "tokenizer/tokenizer.h"

namespace kiln {

/// A context with four endings, of which one is right.
struct Question {
  static constexpr int kEndings = 4;

  std::vector<int32_t> context;
  std::array<std::vector<int32_t>, kEndings> endings;
  int64_t label = 0;
};

/// Whether the file is llm.c's, and so needs no tokenizer.
[[nodiscard]] bool is_tokenized_hellaswag(const Path& path);

/// Reads HellaSwag's JSON Lines or llm.c's file, and checks each question against the model. A
/// context that does not fit beside its endings loses its start.
[[nodiscard]] std::vector<Question> read_hellaswag(const Path& path, const Tokenizer& tokenizer,
                                                   const Config& config);

/// Their number and a checksum, for ranks to compare.
[[nodiscard]] std::string identity_of(const std::vector<Question>& questions);

}  // namespace kiln
