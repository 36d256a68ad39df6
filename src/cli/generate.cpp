#include "cli/generate.h"

#include "infer/samples.h"
#include "system/log.h"

namespace kiln::cli {
namespace {

CompletionRequest only_request(const GenerateFlags& flags, const std::string& text,
                               const Tokenizer& tokenizer, const Config& config) {
  RequestMaker maker(flags, tokenizer, config);
  if (flags.chat && text.empty()) reject("--chat needs a --prompt or a --prompt-file");
  if (flags.chat) return maker.for_chat({{"user", text}});
  if (flags.prompt_ids.empty()) return maker.for_text(text);
  std::vector<int32_t> ids;
  ids.reserve(flags.prompt_ids.size());
  for (const std::string& id : flags.prompt_ids) {
    ids.push_back(
        static_cast<int32_t>(parse_number<int64_t>("--prompt-ids", id, {0, config.vocab - 1})));
  }
  return maker.for_ids(std::move(ids));
}

Samples make_samples(const GenerateFlags& flags, const ModelSource& model,
                     const Tokenizer& tokenizer, const CompletionRequest& request,
                     const PartListener& listener) {
  std::vector<CompletionRequest> requests;
  add_samples(request, flags.samples, requests);
  Completions completions;
  for (const CompletionRequest& each : requests)
    completions.push_back(std::make_shared<Completion>(tokenizer, each));
  BatchLimits limits = limits_for(requests, flags.limits);
  const Compute compute = flags.compute.open_for_generation();
  if (flags.no_cache) {
    const Config& config = model.config();
    return with_loaded_model(compute, model, [&](Executor& executor, const Weights& weights) {
      return run_samples_without_cache(executor, weights, std::min(limits.longest, config.context),
                                       std::min(tokenizer.vocab(), config.vocab), completions,
                                       listener);
    });
  }
  limits.burst = longest_burst(*compute.backend);
  BatchGenerator generator(compute, model, tokenizer.vocab(), limits);
  return run_samples(generator, completions, listener);
}

void print_json(const Samples& samples, bool with_logprobs) {
  Json answers = Json::array();
  for (const CompletionPart& answer : samples.answers)
    answers.push_back(answer_json(answer, with_logprobs));
  Json result = with_samples(answers);
  result["tokens_per_s"] = samples.tokens_per_second();
  result["prefill_ms"] = 1000 * samples.prefill_seconds;
  fmt::print("{}\n", to_line(result));
}

/// Text has no `finish_reason`, so this says why an answer ended, unless by its stop or as asked.
void report_length(const GenerateFlags& flags, const CompletionRequest& request,
                   const CompletionPart& answer) {
  if (finish_reason(answer.finish) != "length") return;
  if (std::ssize(answer.tokens) < request.max_tokens) {
    notice_once(flags.chat ? "the answer ends here because the context is full"
                           : "the text ends here because the context is full; --slide goes on");
  } else if (!flags.answer.max_tokens) {
    notice_once(
        fmt::format("the text ends after {} tokens; --max-tokens gives more", request.max_tokens));
  }
}

void generate_for_prompt(const GenerateFlags& flags) {
  const std::string text =
      flags.prompt_file.empty() ? flags.prompt : read_plain_text(flags.prompt_file);
  ModelSource model = flags.open();
  const Tokenizer tokenizer = flags.text.tokenizer_for(
      model, text.empty() ? TokenizerUse::kDecoding : TokenizerUse::kEncoding);
  const CompletionRequest request = only_request(flags, text, tokenizer, model.config());
  if (flags.compute.json) {
    print_json(make_samples(flags, model, tokenizer, request, {}), flags.logprobs.has_value());
    return;
  }
  std::string opening = flags.prompt_ids.empty() ? text : tokenizer.decode(request.prompt);
  if (flags.chat) opening.clear();
  // The first sample is streamed, and the others follow it whole.
  std::string unprinted = opening;
  const Samples samples = make_samples(flags, model, tokenizer, request,
                                       [&](std::size_t sample, const CompletionPart& part) {
                                         if (sample == 0)
                                           print_now(std::exchange(unprinted, {}) + part.text);
                                       });
  print_now("\n");
  for (std::size_t i = 0; i < samples.answers.size(); ++i) {
    if (i > 0) print_now(fmt::format("---\n{}{}\n", opening, samples.answers[i].text));
    report_length(flags, request, samples.answers[i]);
  }
}

int run_generate(const GenerateFlags& flags) {
  if (flags.no_cache &&
      (!flags.prompts.empty() || flags.limits.cache_mib || flags.limits.fp8_cache))
    reject("--no-cache does not go with --prompts, --cache-memory or --fp8-cache");
  if (!flags.schema_file.empty() && (flags.no_cache || flags.no_stop))
    reject("--json-schema does not go with --no-cache or --no-stop");
  if (flags.no_cache && flags.chat && !flags.answer.max_tokens)
    reject("--no-cache with --chat needs --max-tokens, which sizes the window");
  if (!flags.prompts.empty()) {
    generate_for_file(flags);
    return 0;
  }
  if (!flags.out.empty()) reject("--out needs --prompts");
  if (!flags.ignored_fields.empty()) reject("--ignore-field needs --prompts");
  if (!flags.prompt_fields.empty() || flags.text.reading.format != TextFormat::kAuto ||
      flags.text.reading.literal_quotes)
    reject("--prompt-field, --format and --literal-quotes need --prompts");
  if (flags.logprobs && !flags.compute.json) reject("--logprobs needs --json or --prompts");
  generate_for_prompt(flags);
  return 0;
}

}  // namespace

void add_generate(Command& program) {
  const auto flags = std::make_shared<GenerateFlags>();
  Command command = program.add(
      {"generate", "Continue a prompt, or answer a file of them",
       "--model HuggingFaceTB/SmolLM2-135M-Instruct --chat --prompt \"What is a kiln?\""},
      [flags] {
        flags->limits.graph = !flags->no_graph;
        return run_generate(*flags);
      });
  flags->declare(command);
  command.section("The prompt");
  command.text("--prompt", flags->prompt, "Default: the start of a document");
  command.text("--prompt-file", flags->prompt_file, "A file with the prompt; - is standard input");
  command.texts("--prompt-ids", flags->prompt_ids, "The prompt as token ids");
  command.text("--prompts", flags->prompts,
               "JSON, CSV, Parquet or Arrow, with a prompt or messages in each record. Each is "
               "printed with its answer, in order");
  command.exclude_each_other({"--prompt", "--prompt-file", "--prompt-ids", "--prompts"});
  command.settings_here(
      {Setting::repeated("--prompt-field", flags->prompt_fields)
           .says("The field of --prompts with the prompt; given again, they are joined"),
       Setting::repeated("--ignore-field", flags->ignored_fields)
           .says("A field of --prompts to leave out; it may be given again")});
  command.settings_here(rows_named(table_of(flags->text), {"--format", "--literal-quotes"}));
  command.toggle("--chat", flags->chat,
                 "The prompt is a user's turn, and only the answer is printed");
  command.text("--system", flags->system, "With --chat, the system prompt");
  flags->declare_special_tokens(command);
  command.settings(table_of(flags->answer));
  command.text("--json-schema", flags->schema_file, kSchemaHelp);
  command.number("--samples", flags->samples, {1, 4096}, "How many answers for each prompt");
  command.toggle("--no-stop", flags->no_stop, "Go on after a stop token");
  command.toggle("--slide", flags->slide,
                 "Drop the start of a text that outgrows the context, instead of ending it");
  command.settings(table_of(flags->limits));
  flags->compute.declare(command);
  command.text("--out", flags->out, "With --prompts, a new file that gets all answers or none");
  command.number("--logprobs", flags->logprobs, {0, 20},
                 "Give each token's log-probability, and those of so many of the likeliest");
  command.section(kDeviceHeading);
  command.toggle("--no-cache", flags->no_cache, "Run the whole window for each token, as a check");
  command.toggle("--no-graph", flags->no_graph, kNoGraphHelp);
}

}  // namespace kiln::cli
