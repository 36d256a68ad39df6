#include <unistd.h>

#include <csignal>

#include "cli/generation_flags.h"
#include "cli/serve_adapters.h"
#include "cli/stop_signals.h"
#include "serve/grammar_trial.h"
#include "serve/server.h"
#include "system/environment.h"
#include "system/log.h"

namespace kiln::cli {
namespace {

struct ServeFlags : ModelFlags {
  std::vector<std::string> adapters;
  serve::ServerSettings server;
  serve::AccessSettings access;
  BatchLimits limits;
  bool no_prefix_cache = false;
  int64_t queue = 256;
  ComputeSettings compute;
};

serve::AccessPolicy access_policy(const ServeFlags& flags, bool has_key_flag) {
  serve::AccessSettings access = flags.access;
  // An unset shell variable must not leave the server open.
  if (has_key_flag && access.api_key.empty()) reject("--api-key is empty");
  if (flags.server.host.empty()) reject("--host is empty");
  if (!has_key_flag && !access.no_api_key)
    access.api_key = environment("KILN_API_KEY").value_or("");
  return {flags.server.host, access};
}

/// An adapter may bring its own template, stop tokens and sampling values.
serve::ServedModel served_model(const ServeFlags& flags, const std::string& name,
                                ModelSource& model) {
  const Tokenizer tokenizer = flags.text.tokenizer_for(model, TokenizerUse::kEncoding);
  serve::ServedModel served{
      .name = name,
      .tokenizer = tokenizer,
      .sampling = checked_sampling_defaults(tokenizer, serve::kOpenAiTemperature,
                                            flags.ignore_generation_config),
      .special_tokens = !flags.no_special_tokens,
      .chat_template_kwargs = flags.chat_template_kwargs};
  served.grammars.try_emplace(serve::Route::kCompletions, tokenizer, tokenizer.stop_tokens(),
                              serve::try_grammar_in_process);
  if (flags.chat_template.empty() && flags.chat_template_kwargs.empty() &&
      tokenizer.chat_templates().empty())
    return served;
  const ChatTemplate& chat = served.chat.emplace(flags.open_chat_template(tokenizer));
  served.grammars.try_emplace(serve::Route::kChat, tokenizer, chat.stop_tokens(),
                              serve::try_grammar_in_process);
  served.call_format = serve::CallFormat::of(chat, tokenizer);
  if (served.call_format != nullptr)
    served.call_syntax = served.call_format->syntax_in(chat, tokenizer);
  return served;
}

int run_serve(const ServeFlags& flags, bool has_key_flag) {
  const serve::AccessPolicy access = access_policy(flags, has_key_flag);
  ModelSource model = flags.open();
  serve::ServedModels models{served_model(flags, flags.model, model)};
  const int64_t vocab = models.front().tokenizer.vocab();
  if (!flags.adapters.empty()) model.fetch();
  NamedAdapters adapters = open_adapters(flags.adapters, flags, model);
  for (int32_t i = 0; i < std::ssize(adapters.names); ++i) {
    models.push_back(served_model(flags, adapters.names[i], adapters.sources[i]));
    models.back().adapter = i + 1;
    if (models.back().tokenizer.vocab() != vocab)
      reject(
          "--adapter {}: its tokenizer has {} tokens and the base's {}, so it must be served alone",
          adapters.names[i], models.back().tokenizer.vocab(), vocab);
  }

  BatchLimits limits = flags.limits;
  limits.prefix_cache = !flags.no_prefix_cache;
  BatchGenerator generator(flags.compute.open_for_generation(), model, vocab, limits,
                           adapters.sources);
  for (serve::ServedModel& served : models) served.context = generator.context();
  serve::Scheduler scheduler(generator, flags.limits.sequences + flags.queue);
  const StopSignals signals;
  std::signal(SIGPIPE, SIG_IGN);  // Here it only means that a client has left.

  const serve::Server server(flags.server, access, models, scheduler);
  print_now(fmt::format("Listening on {}\n", server.url()));
  scheduler.run([] { return StopSignals::received() != 0; });
  // All answers are out. A client that is still sending its request must not keep the process
  // alive. Such clients may have taken all threads, so a signal keeps the time.
  std::signal(SIGALRM, [](int) { _exit(0); });
  alarm(2);
  return 0;
}

}  // namespace

void add_serve(Command& program) {
  const auto flags = std::make_shared<ServeFlags>();
  const SettingsTable key{Setting::text("--api-key", flags->access.api_key)
                              .says("The key that clients must send. Default: KILN_API_KEY")};
  const auto command = std::make_shared<Command>(program);
  *command = program.add(
      {"serve", "Answer OpenAI's interface over HTTP",
       "--model HuggingFaceTB/SmolLM2-135M-Instruct --port 8000"},
      [flags, command, key] { return run_serve(*flags, !command->given(key).empty()); });
  flags->declare(*command);
  command->settings_here({Setting::repeated("--adapter", flags->adapters)
                              .says("NAME=PATH: an adapter on the model, for requests that name "
                                    "it; it may be given again")});
  flags->declare_special_tokens(*command);
  command->section("The server");
  command->text("--host", flags->server.host, "The address to listen on; 0.0.0.0 for all");
  command->number("--port", flags->server.port, {0, UINT16_MAX}, "0 takes a free one");
  command->settings_here(key);
  command->toggle("--no-api-key", flags->access.no_api_key,
                  "Ask for no key, even if other machines can reach the server");
  command->exclude_each_other({"--api-key", "--no-api-key"});
  command->texts("--allow-origin", flags->access.origins,
                 "Web pages that may call the server, such as http://localhost:3000; * for all");
  command->texts("--allow-host", flags->access.hosts,
                 "Names besides localhost that requests may have as their Host, as behind a proxy");
  command->toggle("--no-request-log", flags->server.no_request_log,
                  "Write no line for each request");
  command->settings(table_of(flags->limits));
  command->toggle("--no-prefix-cache", flags->no_prefix_cache,
                  "Read each prompt anew, even if an earlier one began alike");
  command->number("--queue", flags->queue, {0, 512},
                  "So many more answers may wait, and the rest get 503");
  command->settings(table_of(flags->compute));
}

}  // namespace kiln::cli
