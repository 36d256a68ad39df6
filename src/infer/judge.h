#pragma once

#include "infer/rewards.h"
#include "settings/grpo_settings.h"

namespace kiln {

/// Scores a model's answers with the rewards of --reward, in training and in evaluation alike.
class Judge {
 public:
  Judge(const GrpoSettings& settings, const Tokenizer& tokenizer);

  [[nodiscard]] const std::vector<Reward>& rewards() const { return rewards_; }
  /// Rejects the first problem that some reward cannot score, by its place in its file.
  void check(const Examples& problems) const;

  /// Finds the answer's content, which follows any reasoning. The result refers to the problems.
  [[nodiscard]] Attempt attempt(const Examples& problems, int64_t problem, const std::string& text,
                                std::vector<int32_t> ids) const;
  /// For each answer, each reward's score before its weight.
  [[nodiscard]] std::vector<Scores> parts_of(std::span<const Attempt> attempts) const;
  /// One answer's weighted sum, or nothing if no reward applies to it.
  [[nodiscard]] std::optional<double> total_of(const Scores& parts) const;

 private:
  std::vector<Reward> rewards_;
  std::optional<ChatTemplate> chat_;
};

/// Each record's last turn as a problem, whose right answer is the record's own.
[[nodiscard]] Examples last_turns_as_problems(const Examples& examples);

/// The text of an example's last answer, up to its stop token.
[[nodiscard]] std::string last_answer_of(const Examples& examples, int64_t example);

}  // namespace kiln
