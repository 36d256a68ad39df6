#pragma once

#include "infer/batch_generator.h"
#include "kiln/model.h"
#include "train/setting.h"

namespace kiln {

/// Each returns a row for every member that has a flag. The rows refer to the argument.
[[nodiscard]] SettingsTable table_of(lm::AnswerSettings& settings);
[[nodiscard]] SettingsTable table_of(BatchLimits& limits);

/// Rejects settings that are out of range. Each `sample` gets other draws from their seed.
[[nodiscard]] CompletionRequest request_for(const lm::Prompt& prompt, lm::AnswerSettings settings,
                                            int64_t sample = 0);

}  // namespace kiln
