#include "settings/grpo_settings.h"

namespace kiln {

SettingsTable table_of(GrpoSettings& settings) {
  static constexpr std::array<std::string_view, 4> kLossNames{"dapo", "grpo", "dr_grpo", "gspo"};
  static constexpr std::array<std::string_view, 3> kScaleNames{"group", "batch", "none"};
  return under_heading(
      "Rewards",
      {
          Setting::texts("--reward", settings.rewards)
              .says("Train by GRPO on the sum of these: exact, number, json, choice, "
                    "regex:PATTERN, length:N or command:PROGRAM, each with *WEIGHT if you like"),
          Setting::number("--group", settings.group, {1, 1024})
              .says("Answers to each prompt; 1 with --teacher"),
          Setting::number("--prompts-per-step", settings.prompts, {1, 1024})
              .says("Each gets a group of answers; 32 with --teacher"),
          Setting::number("--max-tokens", settings.max_tokens, {1, 1 << 20})
              .says("The most in an answer"),
          Setting::choice("--loss-type", settings.loss_type, kLossNames)
              .says("dapo takes the mean over all tokens, grpo and gspo over each answer first, "
                    "and dr_grpo counts --max-tokens for each answer"),
          Setting::choice("--scale-rewards", settings.scale, kScaleNames)
              .says("Whose deviation divides an advantage"),
          Setting::toggle("--mask-truncated", settings.masks_truncated)
              .says("Do not learn from an answer that was cut off"),
          Setting::number("--resample", settings.resample, {0, 16})
              .says("Replace a group whose answers all get one reward by another prompt's, up to "
                    "so many times"),
      });
}

}  // namespace kiln
