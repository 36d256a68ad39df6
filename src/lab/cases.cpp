#include "lab/cases.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/check.h"

namespace kiln::lab {

const std::vector<Case>& all_cases() {
  static const std::vector<Case> cases = [] {
    std::vector<Case> all;
    for (const std::vector<Case>& file : Registration<Case>::by_file())
      all.insert(all.end(), file.begin(), file.end());
    std::ranges::stable_sort(all, {}, &Case::kernel);
    return all;
  }();
  return cases;
}

std::vector<Case> cases_named(std::string_view kernel) {
  std::vector<Case> found;
  std::vector<std::string_view> known;
  for (const Case& candidate : all_cases()) {
    if (kernel.empty() || candidate.kernel == kernel) found.push_back(candidate);
    if (known.empty() || known.back() != candidate.kernel) known.push_back(candidate.kernel);
  }
  if (found.empty())
    reject("unknown kernel '{}'; the kernels are {}", kernel, fmt::join(known, ", "));
  return found;
}

}  // namespace kiln::lab
