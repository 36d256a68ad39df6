#include "cli/generation_flags.h"

#include <fmt/core.h>

#include "cli/process.h"
#include "infer/chat_request.h"

namespace kiln::cli {

void ModelFlags::declare(Command& command) {
  command.section("The model");
  command.text("--model", model, kModelHelp);
  command.require("--model");
  command.text("--base", base, kBaseHelp);
  declare_tokenizer(command, text);
  command.text("--chat-template", chat_template, "A Jinja file. Default: the model's own");
  command.text("--chat-template-kwargs", chat_template_kwargs,
               R"(The template's variables as JSON, such as {"enable_thinking": false})");
  command.toggle("--ignore-generation-config", ignore_generation_config,
                 "Do not take the sampling defaults from the model's generation_config.json");
}

void ModelFlags::declare_special_tokens(Command& command) {
  command.toggle("--special-tokens", text.reading.special_tokens,
                 "Read <|endoftext|> in a plain prompt as that token, which is the default");
  command.toggle("--no-special-tokens", no_special_tokens, "Read it as plain characters");
  command.exclude_each_other({"--special-tokens", "--no-special-tokens"});
}

ChatTemplate ModelFlags::open_chat_template(const Tokenizer& tokenizer) const {
  std::ignore = template_variables(chat_template_kwargs);
  return ChatTemplate(tokenizer,
                      chat_template.empty() ? std::nullopt : std::optional<Path>(chat_template));
}

void print_now(std::string_view text) {
  fmt::print("{}", text);
  flush_results();
}

}  // namespace kiln::cli
