#include <editline/readline.h>
#include <unistd.h>

#include <clocale>
#include <iostream>

#include "api/access.h"
#include "cli/generation_flags.h"
#include "cli/stop_signals.h"
#include "core/check.h"
#include "system/log.h"

namespace kiln::cli {
namespace {

struct ChatFlags : ModelFlags {
  std::string system;
  lm::AnswerSettings answer;
  bool slide = false;
  ComputeSettings compute;
};

/// Returns nothing at the end of the input.
std::optional<std::string> read_turn() {
  if (isatty(STDIN_FILENO) == 0) {
    std::string line;
    if (!std::getline(std::cin, line)) return std::nullopt;
    if (line.ends_with('\r')) line.pop_back();
    return line;
  }
  const std::unique_ptr<char, void (*)(void*)> line(readline("> "), std::free);
  if (!line) return std::nullopt;
  add_history(line.get());
  return line.get();
}

/// Forgets the oldest turns until the prompt leaves room for an answer. The system prompt stays.
lm::Prompt fitted_prompt(const lm::Tokenizer& tokenizer, std::vector<lm::Message>& messages,
                         int64_t room) {
  const int64_t first_turn = messages[0].role == "system" ? 1 : 0;
  lm::Prompt prompt = tokenizer.chat_prompt(messages);
  while (std::ssize(prompt.tokens) > room && std::ssize(messages) > first_turn + 1) {
    notice_once("the context is full, so --slide drops the oldest turns");
    messages.erase(messages.begin() + first_turn, messages.begin() + first_turn + 2);
    prompt = tokenizer.chat_prompt(messages);
  }
  return prompt;
}

class Chat {
 public:
  Chat(const ChatFlags& flags, const lm::Model& model)
      : flags_(flags),
        tokenizer_(checked_tokenizer(flags, model)),
        generator_(lm::Access::generator(model, flags.compute, {.sequences = 1},
                                         flags.ignore_generation_config)) {
    clear();
  }

  void clear() {
    messages_.clear();
    if (!flags_.system.empty()) messages_.push_back({"system", flags_.system});
  }

  /// Prints the answer, and returns the signal that interrupted it, or else 0.
  int answer(const std::string& turn) {
    std::vector<lm::Message> longer = messages_;
    longer.push_back({"user", turn});
    lm::AnswerSettings settings = flags_.answer;
    settings.seed ^= turns_++;  // A question that is asked again gets other draws.
    const lm::Prompt prompt = prompt_for(longer);
    const StopSignals signals;
    const lm::Answer answer = generator_.generate(prompt, settings, [](std::string_view text) {
      print_now(text);
      return StopSignals::received() == 0;
    });
    print_now("\n");
    if (answer.finish == lm::FinishReason::kLength) {
      log_line(std::ssize(answer.tokens) == settings.max_tokens
                   ? "kiln: the answer ends here because of --max-tokens"
                   : "kiln: the answer ends here because the context is full");
    }
    messages_ = std::move(longer);
    messages_.push_back({"assistant", answer.text});
    return StopSignals::received();
  }

 private:
  /// A bad template or setting is refused before the weights load, and not after the first turn.
  static lm::Tokenizer checked_tokenizer(const ChatFlags& flags, const lm::Model& model) {
    std::ignore = request_for({}, flags.answer, SamplingDefaults(kDefaultTemperature));
    std::ignore = flags.open_chat_template(lm::Access::state(model).tokenizer);
    const lm::Tokenizer own =
        model.tokenizer().with_chat_template_kwargs(flags.chat_template_kwargs);
    return flags.chat_template.empty() ? own : own.with_chat_template(flags.chat_template);
  }

  /// With --slide, `messages` may lose its oldest turns.
  lm::Prompt prompt_for(std::vector<lm::Message>& messages) const {
    const int64_t context = generator_.context_length();
    const int64_t answer_room = std::min(flags_.answer.max_tokens.value_or(context), context / 4);
    lm::Prompt prompt = flags_.slide ? fitted_prompt(tokenizer_, messages, context - answer_room)
                                     : tokenizer_.chat_prompt(messages);
    if (std::ssize(prompt.tokens) > context && !flags_.slide) {
      reject("{}; /clear starts again, and --slide would drop the oldest turns",
             PromptTooLong(std::ssize(prompt.tokens), context).what());
    }
    return prompt;
  }

  const ChatFlags& flags_;
  lm::Tokenizer tokenizer_;
  lm::Generator generator_;
  std::vector<lm::Message> messages_;
  int64_t turns_ = 0;
};

int run_chat(const ChatFlags& flags) {
  std::setlocale(LC_CTYPE, "");  // The line editor must know how the terminal spells characters.
  Chat chat(flags, lm::Model(flags.model, flags.text.tokenizer, flags.base));
  if (isatty(STDIN_FILENO) != 0)
    log_line("/clear starts again, Ctrl-C stops an answer, and /exit or Ctrl-D leaves.");
  for (std::optional<std::string> turn = read_turn(); turn && turn != "/exit"; turn = read_turn()) {
    if (turn == "/clear") chat.clear();
    if (turn == "/clear" || turn->empty()) continue;
    try {
      if (const int signal = chat.answer(*turn); signal != 0 && signal != SIGINT)
        return 128 + signal;
    } catch (const InputError& error) {
      if (isatty(STDIN_FILENO) == 0) throw;
      log_error(error.what());
    }
  }
  return 0;
}

}  // namespace

void add_chat(Command& program) {
  const auto flags = std::make_shared<ChatFlags>();
  Command command =
      program.add({"chat", "Talk with a model in the terminal",
                   "--model HuggingFaceTB/SmolLM2-135M-Instruct --system \"Be brief.\""},
                  [flags] { return run_chat(*flags); });
  flags->declare(command);
  command.section("The chat");
  command.text("--system", flags->system, "The system prompt");
  command.toggle("--slide", flags->slide, "Drop the oldest turns when the context is nearly full");
  declare_answer(command, flags->answer);
  declare_device(command, flags->compute);
}

}  // namespace kiln::cli
