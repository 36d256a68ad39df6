#pragma once

#include <memory>

#include "settings/setting.h"

namespace kiln {

/// What the sum of the tokens' losses is divided by.
enum class LossType : uint8_t {
  kDapo,    ///< All tokens of the step's answers.
  kGrpo,    ///< Each answer's own tokens, and then the number of answers.
  kDrGrpo,  ///< The number of answers · `max_tokens`.
  kGspo,    ///< As kGrpo. With one update for each batch, a sequence's ratio has the same gradient.
};
/// Whose standard deviation divides an advantage.
enum class RewardScale : uint8_t { kGroup, kBatch, kNone };

struct RewardFunctions;

struct GrpoSettings {
  std::vector<std::string> rewards{};
  int64_t group = 8;    ///< Answers to each prompt.
  int64_t prompts = 8;  ///< In a step.
  int64_t max_tokens = 512;
  LossType loss_type = LossType::kDapo;
  RewardScale scale = RewardScale::kGroup;
  bool masks_truncated = false;
  int64_t resample = 0;  ///< How often a group with no signal is replaced, at most.
  std::shared_ptr<const RewardFunctions> functions{};  ///< Only the library sets these.

  bool operator==(const GrpoSettings&) const = default;
};

/// Returns a row for every member that has a flag. The rows refer to `settings`.
[[nodiscard]] SettingsTable table_of(GrpoSettings& settings);

}  // namespace kiln
