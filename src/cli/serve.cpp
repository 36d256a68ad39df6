#include <thread>

#include "cli/generation_flags.h"
#include "cli/stop_signals.h"
#include "serve/server.h"
#include "system/environment.h"
#include "system/log.h"

namespace kiln::cli {
namespace {

struct ServeFlags {
  std::string model, chat_template;
  TextSettings text;
  serve::ServerSettings server;
  BatchLimits limits;
  int64_t queue = 256;
  ComputeSettings compute;
};

int run_serve(const ServeFlags& flags, bool has_key_flag) {
  serve::ServerSettings settings = flags.server;
  // An unset shell variable must not leave the server open.
  if (has_key_flag && settings.api_key.empty()) reject("--api-key is empty");
  if (settings.host.empty()) reject("--host is empty");
  if (!has_key_flag) settings.api_key = environment("KILN_API_KEY").value_or("");
  ModelSource model(flags.model);
  serve::ServedModel served{flags.model, flags.text.tokenizer_for(model, TokenizerUse::kEncoding)};
  served.special_tokens = flags.text.reading.special_tokens;
  if (!flags.chat_template.empty() || !served.tokenizer.chat_templates().empty())
    served.chat = open_chat_template(served.tokenizer, flags.chat_template);
  BatchGenerator generator(flags.compute.open_for_generation(), model, served.tokenizer.vocab(),
                           flags.limits);
  serve::Scheduler scheduler(generator, flags.limits.sequences + flags.queue);
  const StopSignals signals;
  std::signal(SIGPIPE, SIG_IGN);  // Here it only means that a client has left.
  const serve::Server server(settings, served, scheduler);
  fmt::print("Listening on {}\n", server.url());
  std::fflush(stdout);
  scheduler.run([] { return StopSignals::received() != 0; });
  // All answers are out. A client that is still sending its request must not keep the process
  // alive.
  std::thread([] {
    std::this_thread::sleep_for(std::chrono::seconds(2));
    std::_Exit(0);
  }).detach();
  return 0;
}

}  // namespace

void add_serve(Command& program) {
  const auto flags = std::make_shared<ServeFlags>();
  const SettingsTable key{Setting::text("--api-key", flags->server.api_key)};
  const auto command = std::make_shared<Command>(program);
  *command = program.add(
      {"serve", "Answer OpenAI's interface over HTTP",
       "--model HuggingFaceTB/SmolLM2-135M-Instruct --port 8000"},
      [flags, command, key] { return run_serve(*flags, !command->given(key).empty()); });
  command->section("The model");
  command->text("--model", flags->model, kModelHelp);
  command->require("--model");
  command->text("--chat-template", flags->chat_template, "A Jinja file. Default: the model's own");
  declare_tokenizer(*command, flags->text);
  command->toggle("--special-tokens", flags->text.reading.special_tokens,
                  "Read <|endoftext|> in a plain prompt as that token");
  command->section("The server");
  command->text("--host", flags->server.host, "The address to listen on; 0.0.0.0 for all");
  command->number("--port", flags->server.port, {0, UINT16_MAX}, "0 takes a free one");
  command->settings(key, {{"--api-key", "The key that clients must send. Default: KILN_API_KEY"}});
  declare_batch_limits(*command, flags->limits);
  command->number("--queue", flags->queue, {0, 512},
                  "So many more answers may wait, and the rest get 503");
  declare_device(*command, flags->compute);
}

}  // namespace kiln::cli
