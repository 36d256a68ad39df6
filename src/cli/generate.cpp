#include "cli/generate.h"

#include <algorithm>

#include "api/access.h"
#include "data/text.h"
#include "infer/generate.h"
#include "infer/loaded_model.h"
#include "system/json.h"
#include "system/log.h"

namespace kiln::cli {
namespace {

std::string prompt_text(const GenerateFlags& flags) {
  std::string text = flags.prompt;
  if (flags.prompt_file.empty()) return text;
  TextReader reader(flags.prompt_file, {TextFormat::kPlain});
  while (std::optional<TextPiece> piece = reader.next()) {
    piece->clean();
    text += piece->bytes;
  }
  return text;
}

using lm::Prompt;

Prompt chat_prompt(const GenerateFlags& flags, const std::string& text,
                   const Tokenizer& tokenizer) {
  if (text.empty()) reject("--chat needs a --prompt or a --prompt-file");
  if (flags.text.reading.special_tokens)
    reject("--special-tokens does not go with --chat, where a message stays text");
  std::vector<lm::Message> messages{{"user", text}};
  if (!flags.system.empty()) messages.insert(messages.begin(), {"system", flags.system});
  const lm::Tokenizer own = lm::Access::tokenizer(tokenizer);
  return (flags.chat_template.empty() ? own : own.with_chat_template(flags.chat_template))
      .chat_prompt(messages);
}

Prompt plain_prompt(const GenerateFlags& flags, const std::string& text, const Tokenizer& tokenizer,
                    const Config& config) {
  if (!flags.system.empty() || !flags.chat_template.empty())
    reject("{} needs --chat", flags.system.empty() ? "--chat-template" : "--system");
  Prompt prompt{{}, tokenizer.stop_tokens()};
  if (flags.prompt_ids.empty())
    prompt.tokens = tokenizer.encode_prompt(text, flags.text.reading.special_tokens);
  for (const std::string& id : flags.prompt_ids) {
    prompt.tokens.push_back(
        static_cast<int32_t>(parse_number<int64_t>("--prompt-ids", id, {0, config.vocab - 1})));
  }
  return prompt;
}

void check_prompt(const GenerateFlags& flags, const std::vector<int32_t>& prompt,
                  const Config& config) {
  if (const int32_t id = *std::max_element(prompt.begin(), prompt.end()); id >= config.vocab) {
    reject(
        "the prompt has the id {}, and the model's vocabulary ends at {}; is --tokenizer the "
        "model's?",
        id, config.vocab - 1);
  }
  if (std::ssize(prompt) > config.context) {
    notice_once(fmt::format("the prompt has {} tokens, and the model sees only the last {}",
                            prompt.size(), config.context));
  } else if (std::ssize(prompt) + flags.answer.max_tokens - 1 > config.context) {
    notice_once(
        fmt::format("whenever the context of {} tokens is full, the model forgets its older half",
                    config.context));
  }
}

/// Decodes what follows a prompt, without the token that ends a sample.
class Continuation {
 public:
  Continuation(const Tokenizer& tokenizer, std::span<const int32_t> prompt,
               std::vector<int32_t> stop)
      : after_prompt_(past(tokenizer, prompt)), decoder_(after_prompt_), stop_(std::move(stop)) {}

  std::string push(std::span<const int32_t> tokens) { return decoder_.push(without_stop(tokens)); }
  std::string finish() { return decoder_.finish(); }
  /// The text of a complete sample, whatever has been pushed.
  [[nodiscard]] std::string whole(std::span<const int32_t> tokens) const {
    TextDecoder decoder = after_prompt_;
    const std::string text = decoder.push(without_stop(tokens));
    return text + decoder.finish();
  }

 private:
  /// A decoder takes the space off the start of a text, so it must see the prompt go by.
  static TextDecoder past(const Tokenizer& tokenizer, std::span<const int32_t> prompt) {
    TextDecoder decoder(tokenizer);
    std::ignore = decoder.push(prompt);
    std::ignore = decoder.finish();
    return decoder;
  }
  [[nodiscard]] std::span<const int32_t> without_stop(std::span<const int32_t> tokens) const {
    return tokens.first(tokens.size() - (std::ranges::count(stop_, tokens.back()) > 0 ? 1 : 0));
  }

  TextDecoder after_prompt_, decoder_;
  std::vector<int32_t> stop_;
};

void print_json(const Generation& generation, const Continuation& continuation) {
  Json samples = Json::array();
  for (const std::vector<int32_t>& tokens : generation.samples)
    samples.push_back({{"text", continuation.whole(tokens)}, {"tokens", tokens}});
  Json result = samples[0];
  result.update(Json{{"tokens_per_s", generation.tokens_per_second()},
                     {"prefill_ms", 1000 * generation.prefill_seconds},
                     {"samples", samples}});
  fmt::print("{}\n", to_line(result));
}

int run_generate(const GenerateFlags& flags) {
  if (flags.no_cache && (flags.needs_requests() || !flags.prompts.empty()))
    reject(
        "--no-cache does not go with --prompts, --stop, --min-p, --logprobs, --cache-memory or a "
        "penalty");
  if (!flags.prompts.empty()) {
    generate_for_file(flags);
    return 0;
  }
  const std::string text = prompt_text(flags);
  ModelSource model(flags.model);
  const Tokenizer tokenizer = flags.text.tokenizer_for(
      model, text.empty() ? TokenizerUse::kDecoding : TokenizerUse::kEncoding);
  const Config& config = model.config();
  const Prompt asked = flags.chat ? chat_prompt(flags, text, tokenizer)
                                  : plain_prompt(flags, text, tokenizer, config);
  const std::vector<int32_t>& prompt = asked.tokens;
  const std::vector<int32_t> stop = flags.no_stop ? std::vector<int32_t>() : asked.stop_tokens;
  std::string opening = flags.prompt_ids.empty() ? text : tokenizer.decode(prompt);
  if (flags.chat) opening.clear();
  if (flags.needs_requests()) {
    CompletionRequest request = request_for({prompt, stop}, flags.answer);
    request.logprobs = flags.logprobs;
    generate_samples(flags, model, tokenizer, request, opening);
    return 0;
  }
  check_prompt(flags, prompt, config);
  const GenerationSettings settings{
      flags.answer.max_tokens,
      config.context,
      std::min(tokenizer.vocab(), config.vocab),
      {flags.answer.temperature, flags.answer.top_k, flags.answer.top_p},
      seeded_draws(flags.answer.seed),
      flags.samples,
      stop,
      !flags.no_cache,
      !flags.no_graph};
  Continuation first(tokenizer, prompt, settings.stop);
  // The first sample is streamed, and the others follow it whole.
  std::string unprinted = opening;
  const auto stream = [&](int64_t sample, std::span<const int32_t> tokens) {
    if (flags.compute.json || sample > 0) return;
    fmt::print("{}{}", std::exchange(unprinted, {}), first.push(tokens));
    std::fflush(stdout);
  };
  const Generation generation = with_loaded_model(
      flags.compute.open_for_generation(), model, [&](Executor& executor, const Weights& weights) {
        return generate(executor, weights, prompt, settings, stream);
      });
  if (!generation.is_finite) std::ignore = finish_reason(Finish::kNotFinite);  // This throws.
  if (flags.compute.json) {
    print_json(generation, first);
    return 0;
  }
  fmt::print("{}\n", first.finish());
  for (std::size_t i = 1; i < generation.samples.size(); ++i)
    fmt::print("---\n{}{}\n", opening, first.whole(generation.samples[i]));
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
  command.section("The model and the prompt");
  command.text("--model", flags->model, kModelHelp);
  command.require("--model");
  declare_tokenizer(command, flags->text);
  command.text("--prompt", flags->prompt, "Default: the start of a document");
  command.text("--prompt-file", flags->prompt_file, "A file with the prompt; - is standard input");
  command.texts("--prompt-ids", flags->prompt_ids, "The prompt as token ids");
  command.text(
      "--prompts", flags->prompts,
      "JSON Lines with a prompt or messages in each. A line is printed for each, in order");
  command.exclude_each_other({"--prompt", "--prompt-file", "--prompt-ids", "--prompts"});
  command.toggle("--chat", flags->chat,
                 "The prompt is a user's turn, and only the answer is printed");
  command.text("--system", flags->system, "With --chat, the system prompt");
  command.text("--chat-template", flags->chat_template,
               "With --chat, a Jinja file. Default: the model's own");
  command.toggle("--special-tokens", flags->text.reading.special_tokens,
                 "Read <|endoftext|> in the prompt as that token");
  declare_answer(command, flags->answer);
  command.number("--samples", flags->samples, {1, 4096}, "How many, made side by side");
  command.toggle("--no-stop", flags->no_stop, "Go on after a stop token");
  declare_batch_limits(command, flags->limits);
  flags->compute.declare(command);
  command.number("--logprobs", flags->logprobs, {0, 20},
                 "Give each token's log-probability, and those of so many of the likeliest");
  command.section(kDeviceSection);
  command.toggle("--no-cache", flags->no_cache, "Run the whole window for each token, as a check");
  command.toggle("--no-graph", flags->no_graph, kNoGraphHelp);
}

}  // namespace kiln::cli
