#include "settings/answer_settings.h"

#include "infer/request_json.h"

namespace kiln {

SettingsTable table_of(lm::AnswerSettings& settings) {
  return under_heading(
      "Sampling",
      {
          Setting::number("--max-tokens", settings.max_tokens, {1, 1 << 24})
              .says("The most new tokens in an answer. Default: no limit in a chat or for a model "
                    "tuned on pairs, and otherwise 128"),
          Setting::number("--temperature", settings.temperature, {0, 1e6})
              .says("0 is greedy. Default: the model's, or else 0.8"),
          Setting::number("--top-k", settings.top_k, kCount)
              .says("Keep the likeliest K tokens; 0 for all. Default: the model's, or else 0"),
          Setting::number("--top-p", settings.top_p, {0, 1})
              .says("Keep the fewest tokens with this much probability. Default: the model's, or "
                    "else 1"),
          Setting::number("--min-p", settings.min_p, {0, 1})
              .says("Drop the tokens with less than this share of the likeliest one's probability. "
                    "Default: the model's, or else 0"),
          Setting::number("--repetition-penalty", settings.repetition_penalty, {0.01, 100})
              .says("Above 1, tokens that have appeared get less likely. Default: the model's, or "
                    "else 1"),
          Setting::number("--presence-penalty", settings.presence_penalty, {-2, 2})
              .says("Taken off the logit of each token that has been generated"),
          Setting::number("--frequency-penalty", settings.frequency_penalty, {-2, 2})
              .says("Taken off a token's logit for each time that it has been generated"),
          Setting::texts("--stop", settings.stop).says("An answer ends before any of these texts"),
          Setting::number("--seed", settings.seed, {0, INT64_MAX}).says("One seed gives one text"),
      });
}

SettingsTable table_of(BatchLimits& limits) {
  return under_heading("Batching",
                       {
                           Setting::number("--batch", limits.sequences, {1, 1024})
                               .says("The most answers that are made at once"),
                           Setting::number("--cache-memory", limits.cache_mib, {1, 1 << 24})
                               .says("MiB for their keys and values. Default: enough for 2048 "
                                     "tokens each, if that fits"),
                           Setting::toggle("--fp8-cache", limits.fp8_cache).says(kFp8CacheHelp),
                       });
}

SamplingChoice sampling_choice(const lm::AnswerSettings& settings) {
  const auto narrowed = [](std::optional<double> value) {
    return value ? std::optional(static_cast<float>(*value)) : std::nullopt;
  };
  return {narrowed(settings.temperature), settings.top_k, narrowed(settings.top_p),
          narrowed(settings.min_p), narrowed(settings.repetition_penalty)};
}

CompletionRequest request_for(const lm::Prompt& prompt, lm::AnswerSettings settings,
                              const SamplingDefaults& defaults, int64_t sample) {
  const bool has_end = prompt.is_chat || defaults.ends_plain_answers();
  check_ranges(table_of(settings));
  check_stop_texts(settings.stop);
  return {.prompt = prompt.tokens,
          .max_tokens = settings.max_tokens.value_or(has_end ? kNoTokenLimit : kUsualContinuation),
          .sampler = defaults.resolve(sampling_choice(settings),
                                      {.presence_penalty = settings.presence_penalty,
                                       .frequency_penalty = settings.frequency_penalty,
                                       .seed = static_cast<uint64_t>(settings.seed),
                                       .sample = sample}),
          .stop_tokens = prompt.stop_tokens,
          .stop_texts = settings.stop};
}

}  // namespace kiln
