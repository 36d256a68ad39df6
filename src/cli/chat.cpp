#include <editline/readline.h>
#include <unistd.h>

#include <clocale>
#include <iostream>

#include "cli/generation_flags.h"
#include "cli/stop_signals.h"
#include "core/check.h"
#include "infer/chat_request.h"
#include "system/log.h"
#include "system/utf8.h"
#include "tokenizer/channels.h"

namespace kiln::cli {
namespace {

struct ChatFlags : ModelFlags {
  std::string system;
  lm::AnswerSettings answer;
  std::string schema_file;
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

/// A bad template or setting is refused before the weights load, and not after the first turn.
ChatTemplate checked_template(const ChatFlags& flags, const Tokenizer& tokenizer) {
  std::ignore = request_for({}, flags.answer, SamplingDefaults(kDefaultTemperature));
  require_utf8(flags.system, "--system");
  return flags.open_chat_template(tokenizer);
}

class Chat {
 public:
  Chat(const ChatFlags& flags, ModelSource model)
      : flags_(flags),
        tokenizer_(flags.text.tokenizer_for(model, TokenizerUse::kEncoding)),
        template_(checked_template(flags, tokenizer_)),
        defaults_(checked_sampling_defaults(tokenizer_, kDefaultTemperature,
                                            flags.ignore_generation_config)),
        schema_(flags.schema_file, tokenizer_),
        generator_(flags.compute.open_for_generation(), model, tokenizer_.vocab(),
                   {.sequences = 1, .prefix_cache = true}) {
    clear();
  }

  void clear() {
    messages_.clear();
    if (!flags_.system.empty()) messages_.push_back({role_named("system"), flags_.system});
  }

  /// Prints the answer, and returns the signal that interrupted it, or else 0.
  int answer(const std::string& turn) {
    require_utf8(turn, "the text");
    std::vector<Message> longer = messages_;
    longer.push_back({role_named("user"), turn});
    lm::AnswerSettings settings = flags_.answer;
    settings.seed ^= turns_++;  // A question that is asked again gets other draws.
    const lm::Prompt prompt{
        .tokens = prompt_for(longer), .stop_tokens = template_.stop_tokens(), .is_chat = true};
    CompletionRequest request = request_for(prompt, settings, defaults_);
    schema_.constrain(request, &template_);
    const StopSignals signals;
    const CompletionPart answer =
        complete(generator_, tokenizer_, request, [](std::string_view text) {
          print_now(text);
          return StopSignals::received() == 0;
        });
    std::ignore = finish_reason(answer.finish);  // This throws if the model has failed.
    print_now("\n");
    if (answer.finish == Finish::kLength) {
      log_line(std::ssize(answer.tokens) == settings.max_tokens
                   ? "kiln: the answer ends here because of --max-tokens"
                   : "kiln: the answer ends here because the context is full");
    }
    messages_ = std::move(longer);
    messages_.push_back({role_named("assistant"), content_of(answer.text)});
    return StopSignals::received();
  }

 private:
  /// A template with channels takes only the final text of an earlier answer.
  [[nodiscard]] std::string content_of(const std::string& answer) const {
    return template_.has_channels() ? final_text(answer) : answer;
  }

  /// With --slide, `messages` loses its oldest turns until the prompt leaves room for an answer.
  /// The system prompt stays.
  std::vector<int32_t> prompt_for(std::vector<Message>& messages) {
    const int64_t context = generator_.context();
    const int64_t room =
        context - std::min(flags_.answer.max_tokens.value_or(context), context / 4);
    const int64_t first_turn = flags_.system.empty() ? 0 : 1;
    const auto encode = [&] {
      return template_.prompt(messages, {}, template_variables(flags_.chat_template_kwargs));
    };
    std::vector<int32_t> prompt = encode();
    while (flags_.slide && std::ssize(prompt) > room && std::ssize(messages) > first_turn + 1) {
      notice_once("the context is full, so --slide drops the oldest turns");
      messages.erase(messages.begin() + first_turn, messages.begin() + first_turn + 2);
      prompt = encode();
    }
    if (std::ssize(prompt) > context && !flags_.slide) {
      reject("{}; /clear starts again, and --slide would drop the oldest turns",
             PromptTooLong(std::ssize(prompt), context).what());
    }
    return prompt;
  }

  const ChatFlags& flags_;
  Tokenizer tokenizer_;
  ChatTemplate template_;
  SamplingDefaults defaults_;
  AnswerSchema schema_;
  BatchGenerator generator_;
  std::vector<Message> messages_;
  int64_t turns_ = 0;
};

int run_chat(const ChatFlags& flags) {
  std::setlocale(LC_CTYPE, "");  // The line editor must know how the terminal spells characters.
  Chat chat(flags, flags.open());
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
  command.settings(table_of(flags->answer));
  command.text("--json-schema", flags->schema_file, kSchemaHelp);
  command.settings(table_of(flags->compute));
}

}  // namespace kiln::cli
