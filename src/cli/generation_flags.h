#pragma once

// What the commands that generate text share.

#include "api/answer_settings.h"
#include "cli/flags.h"
#include "tokenizer/chat_template.h"

namespace kiln::cli {

void declare_answer(Command& command, lm::AnswerSettings& settings);
void declare_batch_limits(Command& command, BatchLimits& limits);

/// The template in `file`, or else the tokenizer's.
[[nodiscard]] ChatTemplate open_chat_template(const Tokenizer& tokenizer, const std::string& file);

/// Prints a piece of an answer at once, and returns true.
bool print_now(std::string_view text);

}  // namespace kiln::cli
