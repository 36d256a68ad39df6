#pragma once

// What the commands that generate text share.

#include "cli/flags.h"
#include "settings/answer_settings.h"
#include "tokenizer/chat_template.h"

namespace kiln::cli {

/// The model, and how a text or a chat becomes its prompt.
struct ModelFlags {
  std::string model, base;
  TextSettings text;
  std::string chat_template, chat_template_kwargs;
  bool ignore_generation_config = false;
  bool no_special_tokens = false;

  void declare(Command& command);
  /// For the commands that take plain prompts.
  void declare_special_tokens(Command& command);

  /// The template of --chat-template, or else the tokenizer's. It rejects bad
  /// --chat-template-kwargs too.
  [[nodiscard]] ChatTemplate open_chat_template(const Tokenizer& tokenizer) const;
};

/// Prints a piece of an answer at once. Throws if stdout does not take it.
void print_now(std::string_view text);

}  // namespace kiln::cli
