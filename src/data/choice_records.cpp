#include "data/choice_records.h"

#include <set>

#include "data/records.h"

namespace kiln {
namespace {

using Names = std::vector<std::string>;

const Names kQuestionNames{"ctx", "question", "query", "prompt", "context"};
const Names kChoiceNames{"endings", "choices", "options"};
const Names kAnswerNames{"label", "answer", "gold", "answerKey"};

/// With two of the names, such as a question and its context, taking one would lose the other.
const ParsedJson& only_field(const ParsedJson& record, const Names& names,
                             const std::string& place) {
  // HellaSwag's own three names come first, and some copies of it have the others beside them.
  if (record.contains("ctx") && record.contains(names[0])) return record[names[0]];
  Names present;
  for (const std::string& name : names) {
    if (const ParsedJson* field = find_field(record, name); field != nullptr && !field->is_null())
      present.push_back(name);
  }
  if (present.size() != 1) {
    reject("{}: expected one of the fields {}, and found {}", place, quoted_names(names),
           present.empty() ? "none" : quoted_names(present));
  }
  return *find_field(record, present[0]);
}

/// A string may be a choice's label if they have labels, and else its index, its letter or its
/// text.
int64_t answer_index(const ParsedJson& answer, const Names& choices, const Names& labels,
                     const std::string& place) {
  if (!answer.is_string()) return whole_number(answer, 0, std::ssize(choices) - 1, place, "label");
  const auto& text = answer.get_ref<const std::string&>();
  std::set<int64_t> meant;
  for (int64_t i = 0; i < std::ssize(choices); ++i) {
    const bool is_letter = i < 26 && text == std::string(1, static_cast<char>('A' + i));
    const bool fits = labels.empty() ? is_letter || text == std::to_string(i) || text == choices[i]
                                     : i < std::ssize(labels) && text == labels[i];
    if (fits) meant.insert(i);
  }
  if (meant.size() != 1) {
    reject("{}: label {} could mean {} of its {} choices; give the index from 0, as a number",
           place, excerpt(answer), meant.size(), choices.size());
  }
  return *meant.begin();
}

}  // namespace

std::vector<std::string> choice_fields() {
  Names all = kQuestionNames;
  for (const Names& names : {kChoiceNames, kAnswerNames})
    all.insert(all.end(), names.begin(), names.end());
  return all;
}

ChoiceRecord read_choice_record(const ParsedJson& record, const std::string& place) {
  const ParsedJson& choices = only_field(record, kChoiceNames, place);
  // ARC and its kin have a list of texts and a list of their labels.
  ChoiceRecord result{only_field(record, kQuestionNames, place).get<std::string>(),
                      (choices.is_object() ? choices.at("text") : choices).get<Names>()};
  if (result.choices.size() < 2)
    reject("{}: it has {} endings, expected at least 2", place, result.choices.size());
  result.answer =
      answer_index(only_field(record, kAnswerNames, place), result.choices,
                   choices.is_object() ? choices.value("label", Names()) : Names(), place);
  return result;
}

}  // namespace kiln
