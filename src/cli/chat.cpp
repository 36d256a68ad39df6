#include <editline/readline.h>
#include <unistd.h>

#include <clocale>
#include <iostream>

#include "cli/generation_flags.h"
#include "cli/stop_signals.h"
#include "core/check.h"
#include "system/log.h"

namespace kiln::cli {
namespace {

struct ChatFlags {
  std::string model, system, chat_template;
  TextSettings text;
  AnswerFlags answer{.max_tokens = 1024, .stop = {}};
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
std::vector<int32_t> fitted_prompt(ChatTemplate& chat, std::vector<Message>& messages,
                                   int64_t room) {
  const int64_t first_turn = messages[0].role == "system" ? 1 : 0;
  std::vector<int32_t> prompt = chat.prompt(messages);
  while (std::ssize(prompt) > room && std::ssize(messages) > first_turn + 1) {
    notice_once("the context is full, so the model forgets the oldest turns");
    messages.erase(messages.begin() + first_turn, messages.begin() + first_turn + 2);
    prompt = chat.prompt(messages);
  }
  return prompt;
}

int run_chat(const ChatFlags& flags) {
  std::setlocale(LC_CTYPE, "");  // The line editor must know how the terminal spells characters.
  ModelSource model(flags.model);
  const Tokenizer tokenizer = flags.text.tokenizer_for(model, TokenizerUse::kEncoding);
  ChatTemplate chat = open_chat_template(tokenizer, flags.chat_template);
  CompletionRequest request = flags.answer.request({}, chat.stop_tokens(), 0);
  BatchGenerator generator(flags.compute.open(), model, tokenizer.vocab(), {.sequences = 1});
  const int64_t room = generator.context() - std::min(request.max_tokens, generator.context() / 4);
  if (isatty(STDIN_FILENO) != 0)
    log_line("/clear starts again, Ctrl-C stops an answer, and /exit or Ctrl-D leaves.");

  std::vector<Message> messages = opening_messages(flags.system);
  for (std::optional<std::string> turn = read_turn(); turn && turn != "/exit"; turn = read_turn()) {
    if (turn == "/clear") messages = opening_messages(flags.system);
    if (turn == "/clear" || turn->empty()) continue;
    std::vector<Message> longer = messages;
    longer.push_back({"user", turn});
    try {
      request.prompt = fitted_prompt(chat, longer, room);
      generator.check(request);
    } catch (const InputError& error) {
      if (isatty(STDIN_FILENO) == 0) throw;
      log_error(error.what());
      continue;
    }
    const StopSignals signals;
    const CompletionPart answer = stream_completion(generator, tokenizer, request,
                                                    [] { return StopSignals::received() != 0; });
    if (const int signal = StopSignals::received(); signal != 0 && signal != SIGINT)
      return 128 + signal;
    if (answer.finish == Finish::kLength)
      log_line("kiln: the answer was cut short by --max-tokens or the context");
    messages = std::move(longer);
    messages.push_back({"assistant", answer.text});
    ++request.sampler.sample;
  }
  return 0;
}

}  // namespace

void add_chat(Command& program) {
  const auto flags = std::make_shared<ChatFlags>();
  Command command = program.add("chat", "Talk with a model in the terminal",
                                [flags] { return run_chat(*flags); });
  command.text("--model", flags->model, kModelHelp);
  command.require("--model");
  command.text("--system", flags->system, "The system prompt");
  command.text("--chat-template", flags->chat_template, "A Jinja file. Default: the model's own");
  declare_tokenizer(command, flags->text);
  flags->answer.declare(command);
  declare_device(command, flags->compute);
}

}  // namespace kiln::cli
