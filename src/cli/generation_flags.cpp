#include "cli/generation_flags.h"

#include "infer/request_json.h"

namespace kiln::cli {

void AnswerFlags::declare(Command& command) {
  command.number("--max-tokens", max_tokens, {1, 1 << 24}, "The most new tokens in an answer");
  declare_sampling(command, sampler.sampling);
  command.number("--min-p", sampler.min_p, {0, 1},
                 "Drop the tokens with less than this share of the likeliest one's probability");
  command.number("--repetition-penalty", sampler.repetition_penalty, {0.01F, 100},
                 "Above 1, tokens that have appeared get less likely");
  command.number("--presence-penalty", sampler.presence_penalty, {-2, 2},
                 "Taken off the logit of each token that has been generated");
  command.number("--frequency-penalty", sampler.frequency_penalty, {-2, 2},
                 "The same, for each time that it has");
  command.texts("--stop", stop, "An answer ends before any of these texts");
  command.number("--seed", seed, {0, INT64_MAX}, "One seed gives one text");
}

CompletionRequest AnswerFlags::request(std::vector<int32_t> prompt,
                                       std::vector<int32_t> stop_tokens, int64_t sample) const {
  check_stop_texts(stop);
  CompletionRequest result{std::move(prompt), max_tokens, sampler, std::move(stop_tokens), stop};
  result.sampler.seed = seed;
  result.sampler.sample = sample;
  return result;
}

void declare_batch_limits(Command& command, BatchLimits& limits) {
  command.number("--batch", limits.sequences, {1, 1024}, "The most answers that are made at once");
  command.number(
      "--cache-memory", limits.cache_mib, {1, 1 << 24},
      "MiB for their keys and values. Default: enough for 2048 tokens each, if that fits");
}

ChatTemplate open_chat_template(const Tokenizer& tokenizer, const std::string& file) {
  return ChatTemplate(tokenizer, file.empty() ? std::nullopt : std::optional<Path>(file));
}

std::vector<Message> opening_messages(const std::string& system) {
  return system.empty() ? std::vector<Message>() : std::vector<Message>{{"system", system}};
}

CompletionPart stream_completion(BatchGenerator& generator, const Tokenizer& tokenizer,
                                 const CompletionRequest& request,
                                 const std::function<bool()>& should_stop) {
  const auto completion = std::make_shared<Completion>(tokenizer, request);
  generator.add(completion);
  CompletionPart whole;
  while (whole.finish == Finish::kNo) {
    generator.step();
    if (should_stop && should_stop()) completion->end(Finish::kCancelled);
    const CompletionPart part = completion->take();
    fmt::print("{}", part.text);
    std::fflush(stdout);
    whole.append(part);
  }
  fmt::print("\n");
  std::ignore = finish_reason(whole.finish);
  return whole;
}

}  // namespace kiln::cli
