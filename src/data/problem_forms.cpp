#include "data/problem_forms.h"
#include "core/check.h"
#include "data/record_turns.h"
#include "tokenizer/jinja/format.h"

namespace kiln {
namespace {

using jinja::Value;

constexpr const char* kStandInField = "stand-in answer";

ExampleOptions with_stand_in(ExampleOptions options) {
  if (options.completion_fields.size() > 1)
    reject("--completion-field names the one field with the right answer");
  if (options.train_on != TrainOn::kAssistant)
    reject(
        "--train-on does not apply where the model writes its own answers, of which only those are "
        "scored");
  options.completion_fields = {kStandInField};
  return options;
}

/// Lets a field such as "question" be the prompt, unless the record has a usual one.
void name_prompt(RecordFields& fields) {
  if (!fields.filled(all_names({usual_fields::prompt, usual_fields::messages})).empty()) return;
  const RecordFields::List others = fields.filled(usual_fields::other_prompts);
  if (others.empty() && fields.filled(usual_fields::input).empty())
    reject("it has no prompt and no messages; --prompt-field or --messages-field names them");
  if (!others.empty()) others[0]->name = "prompt";
}

}  // namespace

ProblemForms::ProblemForms(const ExampleOptions& options)
    : options_(options),
      answer_names_(options.completion_fields.empty()
                        ? FieldNames{"answer", "ground_truth", "target", "solution", "completion",
                                     "output", "response"}
                        : options.completion_fields),
      forms_(with_stand_in(options)) {}

std::pair<Conversation, Problem> ProblemForms::read(const Value& record,
                                                    const FieldNames& unread_columns,
                                                    FieldTally& tally) const {
  Problem problem{.record = jinja::to_json(record).bytes};
  RecordFields fields(record, options_.ignored_fields);
  RecordFields::List answers = fields.present(answer_names_);
  if (answers.empty() && !options_.completion_fields.empty())
    reject(R"(it has no field "{}")", answer_names_[0]);
  std::erase_if(answers, std::not_fn(has_content));
  if (!answers.empty()) {
    const Value& answer = answers[0]->value;
    problem.answer =
        answer.is(jinja::Kind::kString) ? answer.bytes() : jinja::to_json(answer).bytes;
    answers[0]->role = FieldRole::kAnswer;
    tally.add(FieldRole::kAnswer, answers[0]->name);
  }
  // A chat that ends in an answer gives that up, since the model is to write it.
  for (RecordField* chat :
       fields.filled(options_.messages_field.empty() ? usual_fields::messages
                                                     : FieldNames{options_.messages_field})) {
    if (!chat->value.is_list()) continue;
    FieldTally unneeded;
    const std::vector<Message> turns = read_turns(chat->value, options_, unneeded);
    if (turns.empty() || turns.back().role != "assistant") continue;
    if (!problem.answer) problem.answer = turns.back().content;
    chat->value = Value::list({chat->value.items().begin(), chat->value.items().end() - 1});
  }
  if (options_.messages_field.empty() && options_.prompt_fields.empty()) name_prompt(fields);
  Value asked = fields.unread();
  asked.assign(Value(kStandInField), Value("?"));
  Conversation conversation = forms_.read(asked, unread_columns, tally);
  if (const std::vector<Message>& turns = conversation.messages; turns.size() > 1)
    problem.prompt = turns[turns.size() - 2].content.value_or("");
  return {std::move(conversation), std::move(problem)};
}

}  // namespace kiln
