#include "data/choice_records.h"

#include <algorithm>
#include <set>

#include "core/parse.h"
#include "data/records.h"

namespace kiln {
namespace {

using Names = std::vector<std::string>;

const Names kQuestionNames{"ctx", "question", "query", "prompt", "context"};
/// A question is wrong without these.
const Names kMaterialNames{"passage", "article", "paragraph", "document", "instruction", "image"};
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

/// A number counts as its digits.
std::string choice_text(const ParsedJson& value, std::string_view part, const std::string& place) {
  if (value.is_string()) return value.get<std::string>();
  if (!value.is_number()) reject("{}: expected text as {}, found {}", place, part, excerpt(value));
  return value.dump();
}

Names choice_texts(const ParsedJson& values, const std::string& place) {
  if (!values.is_structured())
    reject("{}: expected a list as its choices or options, found {}", place, excerpt(values));
  Names texts;
  for (const ParsedJson& value : values)
    texts.push_back(choice_text(value, "each of its choices or options", place));
  return texts;
}

void check_material(const ParsedJson& record, const std::string& question,
                    const std::string& place) {
  for (const std::string& name : kMaterialNames) {
    const ParsedJson* field = find_field(record, name);
    if (field == nullptr || field->is_null()) continue;
    if (!field->is_string() || question.find(field->get<std::string>()) == std::string::npos)
      reject("{}: its \"{}\" is not in its question; put it there, or remove it", place, name);
  }
}

/// A string may be a choice's label if they have labels, and else its index, its letter or its
/// text.
int64_t answer_index(const ParsedJson& answer, const Names& choices, const Names& labels,
                     const std::string& place) {
  // A number is an index, unless the choices have numbers for labels.
  const bool is_numbered = !labels.empty() && parse_exactly<int64_t>(labels[0]).has_value();
  if (!answer.is_string() && !is_numbered)
    return whole_number(answer, 0, std::ssize(choices) - 1, place, "label");
  const std::string text = choice_text(answer, "its label", place);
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
  for (const Names& names : {kChoiceNames, kAnswerNames, kMaterialNames})
    all.insert(all.end(), names.begin(), names.end());
  return all;
}

ChoiceRecord read_choice_record(const ParsedJson& record, const std::string& place) {
  const ParsedJson& choices = only_field(record, kChoiceNames, place);
  // ARC and its kin have a list of texts and a list of their labels. Others have {"A": text, ...}.
  const bool has_lists = choices.is_object() && choices.contains("text");
  ChoiceRecord result{
      .question = choice_text(only_field(record, kQuestionNames, place), "its question", place),
      .choices = choice_texts(has_lists ? choices["text"] : choices, place),
      .is_hellaswag = record.contains("ctx")};
  check_material(record, result.question, place);
  Names labels;
  if (has_lists && choices.contains("label")) labels = choice_texts(choices["label"], place);
  if (choices.is_object() && !has_lists) {
    for (auto choice = choices.begin(); choice != choices.end(); ++choice)
      labels.push_back(choice.key());
  }
  if (result.choices.size() < 2)
    reject("{}: it has {} endings, expected at least 2", place, result.choices.size());
  const ParsedJson& answer = only_field(record, kAnswerNames, place);
  result.answer = answer_index(answer, result.choices, labels, place);
  if (const auto same = std::find(choices.begin(), choices.end(), answer);
      answer.is_number() && same != choices.end() &&
      std::distance(choices.begin(), same) != result.answer) {
    reject("{}: label {} could be an index or one of its choices; give the choice's letter", place,
           excerpt(answer));
  }
  return result;
}

}  // namespace kiln
