#include "cli/generation_flags.h"

#include <fmt/core.h>

namespace kiln::cli {

void declare_answer(Command& command, lm::AnswerSettings& settings) {
  command.section("Sampling");
  command.settings(
      table_of(settings),
      {{"--max-tokens", "The most new tokens in an answer"},
       {"--temperature", "0 is greedy"},
       {"--top-k", "Keep the likeliest K tokens; 0 for all"},
       {"--top-p", "Keep the fewest tokens with this much probability"},
       {"--min-p", "Drop the tokens with less than this share of the likeliest one's probability"},
       {"--repetition-penalty", "Above 1, tokens that have appeared get less likely"},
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

ChatTemplate open_chat_template(const Tokenizer& tokenizer, const std::string& file) {
  return ChatTemplate(tokenizer, file.empty() ? std::nullopt : std::optional<Path>(file));
}

bool print_now(std::string_view text) {
  fmt::print("{}", text);
  std::fflush(stdout);
  return true;
}

}  // namespace kiln::cli
