#pragma once

// The forms in which data sets hold a multiple-choice question.

#include <vector>

#include "system/json.h"

namespace kiln {

struct ChoiceRecord {
  std::string question;
  std::vector<std::string> choices;
  int64_t answer = 0;  ///< An index into `choices`.
  bool is_hellaswag = false;
};

/// All names that those three may have.
[[nodiscard]] std::vector<std::string> choice_fields();

/// Rejects a record whose answer could mean none of its choices, or more than one.
[[nodiscard]] ChoiceRecord read_choice_record(const ParsedJson& record, const std::string& place);

}  // namespace kiln
