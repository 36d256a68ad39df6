#include "data/preference_forms.h"
#include <algorithm>
#include "core/check.h"
#include "data/record_turns.h"
#include "tokenizer/jinja/parse_json.h"

namespace kiln {
namespace {

using jinja::Value;

constexpr std::array<const char*, 2> kSides{"chosen", "rejected"};

/// `usual_fields::preferences` that hold the chosen answer, or else the rejected one.
RecordFields::List answers_in(RecordFields& fields, bool chosen) {
  RecordFields::List found = fields.present(usual_fields::preferences);
  std::erase_if(found, [&](const RecordField* field) {
    return chosen ==
           (field->key.find("rejected") != std::string::npos || field->key.starts_with("non_"));
  });
  return found;
}

ExampleOptions with_answer(ExampleOptions options, const char* name) {
  if (!options.completion_fields.empty())
    reject("--completion-field names one answer, and a preference has two: chosen and rejected");
  if (options.train_on != TrainOn::kAssistant)
    reject("--train-on does not apply to preferences, of which only the answers are scored");
  options.completion_fields = {name};
  return options;
}

/// With no field for it, the prompt is the turns that both chats begin with. A table has those as
/// JSON in a string.
Value common_turns(const Value& chosen, const Value& rejected) {
  if (!holds_turns(chosen) || !holds_turns(rejected))
    reject(
        "it has no prompt; --prompt-field names one, or both answers may be whole chats as lists "
        "of messages");
  const auto turns_of = [](const Value& chat) {
    return chat.is(jinja::Kind::kString) ? jinja::parse_json(chat.bytes()).items() : chat.items();
  };
  std::vector<Value> turns = turns_of(chosen);
  const auto common = std::ranges::mismatch(turns, turns_of(rejected)).in1 - turns.begin();
  if (common == 0 || common == std::ssize(turns))
    reject("it has no prompt, and its chats must begin alike and then differ");
  turns.resize(common);
  return Value::list(turns);
}

}  // namespace

PreferenceForms::PreferenceForms(const ExampleOptions& options)
    : options_(options),
      sides_{ExampleForms(with_answer(options, kSides[0])),
             ExampleForms(with_answer(options, kSides[1]))} {}

bool PreferenceForms::has_form(const Value& record, const ExampleOptions& options) {
  RecordFields fields(record, options.ignored_fields);
  return !answers_in(fields, true).empty() && !answers_in(fields, false).empty();
}

std::array<Conversation, 2> PreferenceForms::read(const Value& record,
                                                  const FieldNames& unread_columns,
                                                  FieldTally& tally) const {
  RecordFields fields(record, options_.ignored_fields);
  std::array<Value, 2> answers;
  for (std::size_t side = 0; side < 2; ++side) {
    const RecordFields::List found = answers_in(fields, side == 0);
    if (found.size() != 1)
      reject(R"(it has {} fields for the {} answer, expected one, such as "{}")", found.size(),
             kSides.at(side), kSides.at(side));
    answers.at(side) = found[0]->value;
    found[0]->role = FieldRole::kAnswer;
  }
  // Beside two whole chats, "messages" is usually a copy of the chosen one.
  const RecordFields::List chats = fields.filled(usual_fields::messages);
  const bool has_chat = !chats.empty() && chats[0]->value != answers[0];
  const bool has_prompt =
      options_.names_fields() || has_chat ||
      !fields.filled(all_names({usual_fields::prompt, usual_fields::input})).empty();
  const auto read_side = [&](std::size_t side) {
    Value own = fields.unread();
    if (!has_prompt) own.assign(Value("prompt"), common_turns(answers[0], answers[1]));
    own.assign(Value(kSides.at(side)), answers.at(side));
    return sides_.at(side).read(own, unread_columns, tally);
  };
  return {read_side(0), read_side(1)};
}

}  // namespace kiln
