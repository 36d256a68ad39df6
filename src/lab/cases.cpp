#include "lab/cases.h"

#include <fmt/format.h>

#include <map>

#include "core/check.h"

namespace kiln::lab {

const std::vector<Case>& all_cases() {
  static const std::vector<Case> cases = [] {
    // It keeps each kernel's cases in the order of their file.
    std::multimap<std::string_view, Case> by_kernel;
    for (const std::vector<Case>& file : Registration<Case>::by_file()) {
      for (const Case& each : file) by_kernel.emplace(each.kernel, each);
    }
    std::vector<Case> all;
    all.reserve(by_kernel.size());
    for (const auto& [kernel, each] : by_kernel) all.push_back(each);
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
