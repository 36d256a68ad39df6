#include "core/nearest.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace kiln {
namespace {

/// Levenshtein's distance, in which a swap of two neighbours counts as one edit too.
std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> older(b.size() + 1);
  std::vector<std::size_t> old(b.size() + 1);
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (std::size_t i = 1; i <= a.size(); ++i) {
    older = std::exchange(old, row);
    row[0] = i;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      row[j] = std::min({old[j] + 1, row[j - 1] + 1, old[j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
        row[j] = std::min(row[j], older[j - 2] + 1);
    }
  }
  return row.back();
}

}  // namespace

std::string suggestion_for(std::string_view typed, const std::vector<std::string>& names) {
  constexpr std::size_t kLongestName = 64;
  constexpr std::size_t kShortestPart = 4;
  typed = typed.substr(0, kLongestName);
  const std::size_t allowed = std::max<std::size_t>(typed.size() / 4, 1);
  const std::string* nearest = nullptr;
  std::size_t least = SIZE_MAX;
  for (const std::string& name : names) {
    const std::size_t distance = edit_distance(typed, name);
    // --batch-size is far from --batch by edits, and still means it.
    const bool is_part = std::min(typed.size(), name.size()) >= kShortestPart &&
                         (typed.starts_with(name) || name.starts_with(typed));
    if (distance >= least || (distance > allowed && !is_part)) continue;
    nearest = &name;
    least = distance;
  }
  return nearest == nullptr ? "" : "; did you mean " + *nearest + "?";
}

}  // namespace kiln
