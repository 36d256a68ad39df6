#pragma once

// What `kiln eval --reward` shows of one model's scorecard, or of two on the same problems.

#include "infer/scorecard.h"
#include "system/json.h"

namespace kiln::report {

/// The problems worth a look, by their indices: those on which the two models' rewards differ, or
/// those on which one model falls short of its best. The worst for the first model come first.
[[nodiscard]] std::vector<std::size_t> notable_problems(std::span<const Scorecard> cards);

/// Lines for people, with the first few notable problems.
[[nodiscard]] std::string scores_text(const Examples& problems, std::span<const Scorecard> cards);
[[nodiscard]] Json scores_json(std::span<const Scorecard> cards);
/// One problem's line of --out.
[[nodiscard]] std::string answer_line(const Examples& problems, std::span<const Scorecard> cards,
                                      std::size_t problem);
[[nodiscard]] std::string answers_page(const Examples& problems, std::span<const Scorecard> cards);

}  // namespace kiln::report
