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

void declare_answer(Command& command, lm::AnswerSettings& settings) {
  command.section("Sampling");
  command.settings(
      table_of(settings),
      {{"--max-tokens",
        "The most new tokens in an answer. Default: no limit in a chat or for a model tuned on "
        "pairs, and otherwise 128"},
       {"--temperature", "0 is greedy. Default: the model's, or else 0.8"},
       {"--top-k", "Keep the likeliest K tokens; 0 for all. Default: the model's, or else 0"},
       {"--top-p",
        "Keep the fewest tokens with this much probability. Default: the model's, or else 1"},
       {"--min-p",
        "Drop the tokens with less than this share of the likeliest one's probability. Default: "
        "the model's, or else 0"},
       {"--repetition-penalty",
        "Above 1, tokens that have appeared get less likely. Default: the model's, or else 1"},
       {"--presence-penalty", "Taken off the logit of each token that has been generated"},
       {"--frequency-penalty", "The same, for each time that it has"},
       {"--stop", "An answer ends before any of these texts"},
       {"--seed", "One seed gives one text"}});
}

void declare_batch_limits(Command& command, BatchLimits& limits) {
  command.section("Batching");
  command.settings(
      table_of(limits),
      {{"--batch", "The most answers that are made at once"},
       {"--cache-memory",
        "MiB for their keys and values. Default: enough for 2048 tokens each, if that fits"}});
}

void print_now(std::string_view text) {
  fmt::print("{}", text);
  flush_results();
}

}  // namespace kiln::cli
