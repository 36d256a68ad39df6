#include "api/answer_settings.h"

#include "infer/request_json.h"

namespace kiln {

SettingsTable table_of(lm::AnswerSettings& settings) {
  return {Setting::number("--max-tokens", settings.max_tokens, {1, 1 << 24}),
          Setting::number("--temperature", settings.temperature, {0, 1e6}),
          Setting::number("--top-k", settings.top_k, kCount),
          Setting::number("--top-p", settings.top_p, {0, 1}),
          Setting::number("--min-p", settings.min_p, {0, 1}),
          Setting::number("--repetition-penalty", settings.repetition_penalty, {0.01, 100}),
          Setting::number("--presence-penalty", settings.presence_penalty, {-2, 2}),
          Setting::number("--frequency-penalty", settings.frequency_penalty, {-2, 2}),
          Setting::texts("--stop", settings.stop),
          Setting::number("--seed", settings.seed, {0, INT64_MAX})};
}

SettingsTable table_of(BatchLimits& limits) {
  return {Setting::number("--batch", limits.sequences, {1, 1024}),
          Setting::number("--cache-memory", limits.cache_mib, {1, 1 << 24})};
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
