#pragma once

// A model's greedy answers to a set of problems, with what the rewards make of them.

#include "core/interval.h"
#include "infer/batch_generator.h"
#include "infer/judge.h"

namespace kiln {

struct ScoredAnswer {
  std::string text{};
  bool is_cut = false;
  Scores parts{};                        ///< Each reward's, before its weight.
  std::optional<double> reward{};        ///< Empty if no reward applies.
  std::map<std::string, bool> fields{};  ///< With the reward `json`: see `compare_fields`.
};

struct Scorecard {
  /// Whether each reward is 0 or 1, so that an answer is right or wrong.
  [[nodiscard]] bool is_binary() const;
  [[nodiscard]] std::vector<double> rewards() const;
  [[nodiscard]] Interval reward() const;
  /// For each field: the answers that have it right, and those that were to have it or do.
  [[nodiscard]] std::map<std::string, std::pair<int64_t, int64_t>> fields() const;

  std::string model;  ///< As the user named it.
  std::vector<ScoredAnswer> answers;
};

[[nodiscard]] std::vector<ScoredAnswer> answer_and_score(const Compute& compute,
                                                         const ModelSource& model,
                                                         const Examples& problems,
                                                         const GrpoSettings& settings,
                                                         const BatchLimits& limits);

/// The first model's reward less the second's, for each problem on which both have one.
[[nodiscard]] std::vector<double> differences(const Scorecard& first, const Scorecard& second);

}  // namespace kiln
