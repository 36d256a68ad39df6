#pragma once

#include "infer/batch_generator.h"
#include "infer/sampling_defaults.h"
#include "kiln/model.h"
#include "settings/setting.h"

namespace kiln {

/// The temperature of the commands and the library, for a model that names none.
inline constexpr float kDefaultTemperature = 0.8F;
/// The default length of a text that has no end of its own, such as a base model's.
inline constexpr int64_t kUsualContinuation = 128;

/// Each returns a row for every member that has a flag. The rows refer to the argument.
[[nodiscard]] SettingsTable table_of(lm::AnswerSettings& settings);
inline constexpr const char* kFp8CacheHelp = "Keep the keys and values in 8 bits";
[[nodiscard]] SettingsTable table_of(BatchLimits& limits);

[[nodiscard]] SamplingChoice sampling_choice(const lm::AnswerSettings& settings);
/// Rejects settings that are out of range. Each `sample` gets other draws from their seed.
[[nodiscard]] CompletionRequest request_for(const lm::Prompt& prompt, lm::AnswerSettings settings,
                                            const SamplingDefaults& defaults, int64_t sample = 0);

}  // namespace kiln
