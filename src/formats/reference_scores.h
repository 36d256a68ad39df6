#pragma once

#include <map>
#include <vector>
#include "system/file.h"

namespace kiln {

inline constexpr const char* kReferenceScoresName = "reference_scores.json";

/// What DPO, IPO and KTO keep of the model that a run started from: a number for each pair or
/// labelled answer, by the identity of their set.
using ReferenceScores = std::map<std::string, std::vector<float>>;

/// Replaces no file but an earlier one of its own kind.
void write_reference_scores(const ReferenceScores& scores, const Path& run);
[[nodiscard]] ReferenceScores read_reference_scores(const Path& run);

}  // namespace kiln
