#pragma once

// What the commands that generate text share.

#include "cli/flags.h"
#include "serve/answer_grammar.h"
#include "settings/answer_settings.h"
#include "tokenizer/chat_template.h"

namespace kiln::cli {

/// The model, and how a text or a chat becomes its prompt.
struct ModelFlags : RunModelFlags {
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

inline constexpr const char* kSchemaHelp =
    "A file with a JSON Schema, which each answer then follows";

/// Holds answers to the schema of --json-schema.
class AnswerSchema {
 public:
  /// With no file, it leaves all requests as they are.
  AnswerSchema(const std::string& file, Tokenizer tokenizer);

  /// `chat` has made the request's prompt, or is null for a plain one.
  void constrain(CompletionRequest& request, const ChatTemplate* chat);

 private:
  Tokenizer tokenizer_;
  serve::Demands demands_;
  std::map<std::vector<int32_t>, GrammarCompiler> compilers_;  ///< By their stop tokens.
};

/// All of a text file in UTF-8, however it was saved.
[[nodiscard]] std::string read_plain_text(const std::string& file,
                                          std::size_t most_bytes = SIZE_MAX);

/// Prints a piece of an answer at once. Throws if stdout does not take it.
void print_now(std::string_view text);

}  // namespace kiln::cli
