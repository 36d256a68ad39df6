#pragma once

#include <functional>
#include "data/examples.h"

namespace kiln {

/// An answer that the model has written to a problem.
struct Attempt {
  const Problem& problem;
  std::string text;            ///< All of it.
  std::string content;         ///< Without its reasoning.
  std::vector<int32_t> ids{};  ///< With the stop token, if it came.
};

/// One value of --reward: KIND, KIND:ARGUMENT, or either with *WEIGHT at its end.
class Reward {
 public:
  /// `max_tokens` is where the penalty of `length` reaches −1. A program starts at its first use.
  Reward(const std::string& spec, int64_t max_tokens);

  [[nodiscard]] const std::string& kind() const { return kind_; }
  [[nodiscard]] double weight() const { return weight_; }
  /// Rejects a problem that lacks an answer of the kind which this compares with.
  void check(const Problem& problem) const;
  /// Before the weight. Nothing if the reward does not apply to this problem.
  [[nodiscard]] std::optional<double> of(const Attempt& attempt) const { return score_(attempt); }

 private:
  std::string kind_;
  double weight_ = 1;
  /// For a reward that compares: the form in which two texts must agree, or nothing if a text has
  /// none.
  std::optional<std::string> (*essence_)(std::string_view) = nullptr;
  std::function<std::optional<double>(const Attempt&)> score_;
};

}  // namespace kiln
