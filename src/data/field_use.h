#pragma once

#include <string>
#include <vector>

namespace kiln {

/// What became of the fields of a set's records.
struct FieldUse {
  std::string summary{};  ///< Lines for people: which fields were read as what, and which were not.
  std::vector<std::string> unused{};
};

}  // namespace kiln
