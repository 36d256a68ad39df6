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

/// A score for each of some answers, or nothing where a reward does not apply.
using Scores = std::vector<std::optional<double>>;

/// The rewards that a program has given to the library, which `function:NAME` names.
struct RewardFunctions {
  std::map<std::string, std::function<Scores(std::span<const Attempt>)>> by_name;
};

/// One value of --reward: KIND, KIND:ARGUMENT, or either with *WEIGHT at its end.
class Reward {
 public:
  /// `max_tokens` is where the penalty of `length` reaches −1. A program starts at its first use.
  Reward(const std::string& spec, int64_t max_tokens, const RewardFunctions* functions = nullptr);

  [[nodiscard]] const std::string& kind() const { return kind_; }
  [[nodiscard]] double weight() const { return weight_; }
  /// Rejects a problem that lacks an answer of the kind which this compares with.
  void check(const Problem& problem) const;
  /// Before the weight.
  [[nodiscard]] Scores of(std::span<const Attempt> attempts) const;

 private:
  std::string kind_;
  double weight_ = 1;
  /// For a reward that compares: the form in which two texts must agree, or nothing if a text has
  /// none.
  std::optional<std::string> (*essence_)(std::string_view) = nullptr;
  /// One of these two is set.
  std::function<std::optional<double>(const Attempt&)> score_;
  std::function<Scores(std::span<const Attempt>)> score_all_;
};

/// For each field of the JSON object in `expected`, and each further one in `text`: whether the two
/// agree on it. Empty if `expected` holds no object.
[[nodiscard]] std::map<std::string, bool> compare_fields(std::string_view expected,
                                                         std::string_view text);

}  // namespace kiln
