#include "data/example_forms.h"

#include <algorithm>

#include "data/records.h"
#include "tokenizer/jinja/format.h"
#include "tokenizer/jinja/parse_json.h"

namespace kiln {
namespace {

using jinja::Kind;
using jinja::Value;

/// Other trainers read these, so a record that fills one would be misread without it.
constexpr std::array kUnreadFields{"history", "chat_template_kwargs"};

/// Undefined if the record has no such field.
Value field_named(const Value& record, std::string_view name) {
  if (Value exact = record[name]; !exact.is(Kind::kUndefined)) return exact;
  for (std::size_t i = 0; i < record.keys().size(); ++i) {
    if (is_same_name(record.keys()[i].bytes(), name)) return record.items()[i];
  }
  return {};
}

/// A number counts as its digits, as it does in a CSV file.
std::string string_in(const Value& value, std::string_view what) {
  if (value.is(Kind::kString) || value.is_number()) return jinja::to_string(value).bytes();
  if (!value.is_null()) reject("expected a string as its {}, found {}", what, value.described());
  return "";
}

/// A table holds a list of messages as JSON in a string.
bool is_message_list(const Value& value) {
  if (!value.bytes().starts_with('[')) return value.is_list();
  const Value list = jinja::parse_json(value.bytes());
  return !list.items().empty() && !list.items()[0]["role"].is_null();
}

bool is_empty_answer(const Message& message) {
  return jinja::stripped(message.content.value_or(""), true, false).empty() &&
         message.fields["tool_calls"].is_null();
}

}  // namespace

ExampleForms::Field::Field(const std::string& given, std::vector<std::string> usual)
    : names(given.empty() ? std::move(usual) : std::vector{given}), is_given(!given.empty()) {}

ExampleForms::ExampleForms(const ExampleOptions& options)
    : names_fields_(options.names_fields()),
      messages_(options.messages_field, {"messages", "conversations", "conversation"}),
      prompt_(options.prompt_field, {"prompt", "instruction", "question"}),
      input_(options.input_field, {"input", "context"}),
      completion_(options.completion_field, {"completion", "output", "response", "answer"}),
      system_(options.system_field, {"system", "system_prompt"}),
      tools_(options.tools_field, {"tools"}) {
  const bool names_pair = prompt_.is_given || input_.is_given || completion_.is_given;
  if (names_pair && messages_.is_given)
    reject("--messages-field excludes --prompt-field, --input-field and --completion-field");
  if (names_pair) messages_.names.clear();
  if (messages_.is_given) prompt_.names.clear();
}

std::vector<std::string> ExampleForms::fields() const {
  std::vector<std::string> all;
  for (const Field* field : {&messages_, &prompt_, &completion_, &input_, &system_, &tools_})
    all.insert(all.end(), field->names.begin(), field->names.end());
  all.insert(all.end(), kUnreadFields.begin(), kUnreadFields.end());
  if (!names_fields_) all.emplace_back("text");
  return all;
}

Value ExampleForms::find(const Value& record, const Field& field) {
  Value found;
  for (const std::string& name : field.names) {
    const Value value = field_named(record, name);
    if (found.is_null() && !value.is(Kind::kUndefined)) found = value;
  }
  return found;
}

bool ExampleForms::is_text(const Value& record) const {
  return !names_fields_ && !field_named(record, "text").is_null();
}

bool ExampleForms::has_messages(const Value& record) const {
  return find(record, messages_).is_true();
}

bool ExampleForms::has_form(const Value& record) const {
  return has_messages(record) || (!find(record, prompt_).is(Kind::kUndefined) &&
                                  !find(record, completion_).is(Kind::kUndefined));
}

void ExampleForms::check_fields(const Value& record) const {
  if (is_text(record)) {
    reject(R"(it has a "text" field, so it is text and no example; --messages-field or )"
           "--prompt-field names another field");
  }
  std::vector<std::string> keys;
  for (const Value& key : record.keys()) keys.push_back(key.bytes());
  for (const Field* field : {&messages_, &prompt_, &input_, &completion_, &system_, &tools_}) {
    if (field->is_given && find(record, *field).is(Kind::kUndefined))
      reject("it has no field \"{}\", only {}", field->names[0], quoted_names(keys));
  }
  if (!has_form(record)) {
    reject(
        "expected some messages, or a prompt and a completion, and its fields are {}; "
        "--messages-field, --prompt-field and --completion-field name others",
        keys.empty() ? "none" : quoted_names(keys));
  }
  for (const char* name : kUnreadFields) {
    const Value value = field_named(record, name);
    if (value.is_true() && value.bytes() != "[]" && value.bytes() != "{}")
      reject("kiln does not read its \"{}\", which would change the example", name);
  }
}

Conversation ExampleForms::read_pair(const Value& record) const {
  const Value prompt = find(record, prompt_);
  const Value completion = find(record, completion_);
  if (prompt.is_null()) reject("its prompt is null");
  // An instruction or a question is about the input. A prompt has that in it already.
  const bool has_input =
      input_.is_given || (prompt != field_named(record, "prompt") &&
                          prompt != find(record, input_) && completion != find(record, input_));
  const std::string input = has_input ? string_in(find(record, input_), "input") : "";
  Conversation result;
  if (is_message_list(prompt)) {
    if (!input.empty()) reject("it has an input, and its prompt is a list of messages");
    result.messages = read_messages(prompt);
    for (Message& message : result.messages) message.scored = false;
  } else {
    const std::string text = string_in(prompt, "prompt");
    result.messages.push_back(
        {"user", text + (text.empty() || input.empty() ? "" : "\n\n") + input});
    result.is_plain_pair = prompt != field_named(record, "instruction");
  }
  if (is_message_list(completion)) {
    for (Message& message : read_messages(completion))
      result.messages.push_back(std::move(message));
    result.is_plain_pair = false;
  } else {
    result.messages.push_back({"assistant", string_in(completion, "completion")});
  }
  return result;
}

Conversation ExampleForms::read(const Value& record) const {
  check_fields(record);
  Conversation result = has_messages(record) ? Conversation{read_messages(find(record, messages_))}
                                             : read_pair(record);
  std::vector<Message>& messages = result.messages;
  if (messages.empty()) reject("it has no messages");
  if (const std::string system = string_in(find(record, system_), "system prompt");
      !system.empty()) {
    if (messages[0].role != "system") messages.insert(messages.begin(), {"system", system});
    if (messages[0].content != system) reject("it has two system prompts, which differ");
  }
  result.tools = read_tools(find(record, tools_));
  result.is_plain_pair = result.is_plain_pair && messages.size() == 2 && result.tools.is_null();
  for (Message& message : messages) message.scored = message.scored && !is_empty_answer(message);
  return result;
}

}  // namespace kiln
