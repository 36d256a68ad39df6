#include "data/labelled_forms.h"
#include "core/check.h"
#include "tokenizer/jinja/format.h"

namespace kiln {
namespace {

ExampleOptions without_label(ExampleOptions options) {
  if (options.train_on != TrainOn::kAssistant)
    reject("--train-on does not apply to labelled answers, of which only the last is scored");
  options.label_field.clear();
  return options;
}

}  // namespace

LabelledForms::LabelledForms(const ExampleOptions& options)
    : options_(options),
      label_names_(options.label_field.empty() ? FieldNames{"label", "kto_tag", "desirable"}
                                               : FieldNames{options.label_field}),
      forms_(without_label(options)) {
  if (options.completion_fields.empty() && options.label_field.empty())
    preferences_.emplace(options);
}

std::vector<std::pair<Conversation, bool>> LabelledForms::read(const jinja::Value& record,
                                                               const FieldNames& unread_columns,
                                                               FieldTally& tally) const {
  if (preferences_ && PreferenceForms::has_form(record, options_)) {
    auto [chosen, rejected] = preferences_->read(record, unread_columns, tally);
    return {{std::move(chosen), true}, {std::move(rejected), false}};
  }
  RecordFields fields(record, options_.ignored_fields);
  const RecordFields::List labels = fields.filled(label_names_);
  if (labels.empty())
    reject(
        R"(it has no "{}" that says whether its answer is desirable; --label-field names that field)",
        label_names_[0]);
  const std::optional<bool> is_desirable = truth_of(labels[0]->value);
  for (RecordField* label : labels) {
    if (!is_desirable || truth_of(label->value) != is_desirable)
      reject(R"(its "{}" is {}; expected one label, which is true or false, or 1 or 0)",
             label->name, jinja::to_json(label->value).bytes);
    label->role = FieldRole::kLabel;
    tally.add(label->role, label->name);
  }
  Conversation conversation = forms_.read(fields.unread(), unread_columns, tally);
  std::vector<Message>& turns = conversation.messages;
  for (Message& turn : std::span(turns).first(turns.size() - 1)) turn.scored = false;
  return {{std::move(conversation), is_desirable == true}};
}

}  // namespace kiln
