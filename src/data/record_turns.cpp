#include "data/record_turns.h"

#include <algorithm>

#include "core/check.h"
#include "core/parse.h"
#include "tokenizer/jinja/builtins.h"
#include "tokenizer/jinja/parse_json.h"

namespace kiln {
namespace {

using jinja::Kind;
using jinja::Value;

/// The list that a value is or spells, where a lone object is a list of one. Otherwise the value.
Value listed(const Value& value) {
  Value parsed = value;
  if (const std::string_view text = jinja::stripped(value.bytes(), true, false);
      text.starts_with('[') || text.starts_with('{'))
    parsed = jinja::parse_json(text);
  if (parsed.is(Kind::kDict)) return Value::list({parsed});
  return parsed.is_list() ? parsed : value;
}

std::string speaker_of(const Value& turn) {
  const Value name = turn["role"].is_null() ? turn["from"] : turn["role"];
  return lower_case(jinja::stripped(name.bytes(), true, true));
}

/// ShareGPT and ms-swift give a call a turn of its own.
bool is_call_turn(const Value& turn) {
  return jinja::is_among(speaker_of(turn), " function_call tool_call ");
}

bool is_turn(const Value& object) try {
  if (!is_call_turn(object)) std::ignore = role_named(speaker_of(object));
  return !object[object["role"].is_null() ? "value" : "content"].is_null() ||
         !object["tool_calls"].is_null() || !object["function_call"].is_null();
} catch (const InputError&) {
  return false;
}

/// Llama calls a call's arguments "parameters", and LangChain calls them "args".
Value with_arguments_named(const Value& function) {
  if (!function.is(Kind::kDict) || !function["arguments"].is_null()) return function;
  std::vector<Value> keys = function.keys();
  for (Value& key : keys) {
    if (jinja::is_among(key.bytes(), " parameters args ")) key = Value("arguments");
  }
  return Value::dict(keys, function.items());
}

Value calls_in(const Value& value) {
  const Value list = listed(value);
  if (!list.is_list()) reject(R"(expected a tool call as JSON with a "name" and its "arguments")");
  std::vector<Value> calls;
  for (const Value& given : list.items()) {
    const Value& call = calls.emplace_back(with_arguments_named(given));
    if (!call["function"].is(Kind::kDict)) continue;
    calls.back() = Value::dict(call.keys(), call.items());
    calls.back().assign(Value("function"), with_arguments_named(given["function"]));
  }
  return Value::list(std::move(calls));
}

/// Moves all spellings of calls to "tool_calls".
void gather_calls(const Value& object, RecordFields& fields, const Value& turn) {
  RecordFields::List sources = fields.filled({"tool_calls", "function_call"});
  if (is_call_turn(object)) {
    turn.assign(Value("role"), Value("assistant"));
    turn.assign(Value("content"), Value(""));
    for (RecordField* field : fields.present({"role", "from"})) field->role = FieldRole::kOther;
    for (RecordField* field : fields.filled({"content", "value"})) sources.push_back(field);
  }
  if (sources.size() > 1)
    reject(R"(it has calls in both "{}" and "{}")", sources[0]->name, sources[1]->name);
  if (!sources.empty()) turn.assign(Value("tool_calls"), calls_in(sources[0]->value));
  for (RecordField* field : sources) field->role = FieldRole::kOther;
  for (RecordField* field : fields.present({"function_call"})) field->role = FieldRole::kOther;
}

/// Only the assistant's turns are scored, unless all are.
void check_mark(const Value& object, bool learns, const RecordFields& fields, TrainOn train_on) {
  const bool is_answer = is_call_turn(object) || role_named(speaker_of(object)) == "assistant";
  const bool scores_all = train_on == TrainOn::kAll;
  const std::string& name =
      std::ranges::find(fields.all(), FieldRole::kLabel, &RecordField::role)->name;
  if (is_answer && !learns && scores_all) {
    reject(R"(its "{0}" says not to learn from it, and --train-on all would; --ignore-field "{0}" )"
           "scores it too",
           name);
  }
  if (!is_answer && learns && !scores_all) {
    reject(R"(its "{0}" says to learn from it, and it is not the assistant's; --train-on all )"
           R"(scores every turn, and --ignore-field "{0}" all the assistant's)",
           name);
  }
}

/// The turn in the form that `read_messages` takes.
Value standard_turn(const Value& object, const ExampleOptions& options, FieldTally& tally) {
  if (!object.is(Kind::kDict)) return object;
  RecordFields fields(object, options.ignored_fields);
  Value turn = Value::dict({}, {});
  if (const std::optional<bool> learns = read_loss_marks(fields, options.label_field)) {
    check_mark(object, *learns, fields, options.train_on);
    turn.assign(Value("weight"), Value::integer(*learns ? 1 : 0));
  }
  fields.refuse(usual_fields::media, "is not text, and kiln reads only text");
  gather_calls(object, fields, turn);
  for (const RecordField& field : fields.all()) {
    // --ignore-field may mean a field of the record that has the name of one of these.
    const bool is_core = jinja::is_among(field.key, " role from content value ");
    if (field.role == FieldRole::kLabel || (field.is_ignored && !is_core)) {
      tally.add(field.role, "turn." + field.name);
    } else if (field.role == FieldRole::kNone && (is_core || field.key != "weight") &&
               turn[field.name].is_null()) {
      turn.assign(Value(is_core ? field.key : field.name), field.value);
    }
  }
  return turn;
}

/// A model writes its words and all its calls in one turn.
void append_calls(const Message& from, Message& to) {
  std::vector<Value> calls = to.fields["tool_calls"].items();
  const Value more = from.fields["tool_calls"];
  calls.insert(calls.end(), more.items().begin(), more.items().end());
  to.fields.assign(Value("tool_calls"), Value::list(std::move(calls)));
}

/// Templates reach a turn's field as `.name`, `['name']` or `.get("name")`.
bool names_field(std::string_view source, const std::string& name) {
  return std::ranges::any_of(
      std::array{"." + name, "'" + name + "'", '"' + name + '"'},
      [&](const std::string& use) { return source.find(use) != std::string_view::npos; });
}

}  // namespace

bool holds_turns(const Value& value) {
  if (value.is_list()) {
    // One with a faulty role counts too, so that the message can name that fault.
    return !value.is_true() || std::ranges::any_of(value.items(), [](const Value& item) {
      return is_turn(item) || !item["content"].is_null() || !item["from"].is_null();
    });
  }
  const Value list = listed(value);
  const std::string& text = value.bytes();
  if (!list.is_list() && text.starts_with("[{'") &&
      (text.find("'role': 'user'") != std::string::npos ||
       text.find("'role': 'assistant'") != std::string::npos ||
       text.find("'from': 'human'") != std::string::npos))
    reject("its turns are written as Python prints them; save them as JSON, with json.dumps");
  // A string with a lone object is far more often an answer in JSON than a turn.
  if (text.starts_with('{')) return false;
  return std::ranges::any_of(list.items(), is_turn);
}

std::vector<Message> read_turns(const Value& value, const ExampleOptions& options,
                                FieldTally& tally) {
  const Value list = listed(value);
  if (!list.is_list()) return read_messages(value);  // It says what is wrong.
  std::vector<Value> turns;
  for (const Value& object : list.items()) {
    try {
      turns.push_back(standard_turn(object, options, tally));
    } catch (const InputError& error) {
      reject("message {}: {}", turns.size() + 1, error.what());
    }
  }
  std::vector<Message> messages;
  auto object = list.items().begin();
  for (Message& message : read_messages(Value::list(std::move(turns)))) {
    if (is_call_turn(*object++) && !messages.empty() && messages.back().role == "assistant" &&
        messages.back().scored == message.scored) {
      append_calls(message, messages.back());
    } else {
      messages.push_back(std::move(message));
    }
  }
  return messages;
}

std::vector<Message> read_history(const Value& value, const ExampleOptions& options,
                                  FieldTally& tally) {
  const Value list = listed(value);
  if (list.items().empty() || !list.items()[0].is_list()) return read_turns(value, options, tally);
  std::vector<Message> messages;
  for (const Value& pair : list.items()) {
    if (pair.items().size() != 2) reject("expected a list of pairs, each [question, answer]");
    messages.push_back({"user", pair.items()[0].expect_text().bytes});
    messages.push_back({"assistant", pair.items()[1].expect_text().bytes});
  }
  return messages;
}

std::string words_in(const std::vector<Message>& turns, bool of_assistant) {
  std::string text;
  for (const Message& turn : turns) {
    if ((turn.role == "assistant") != of_assistant) continue;
    text += turn.fields["reasoning_content"].bytes() + "\n" + turn.content.value_or("") + "\n";
  }
  return text;
}

bool is_empty_answer(const Message& message) {
  return jinja::stripped(message.content.value_or(""), true, false).empty() &&
         message.fields["tool_calls"].is_null() && !message.fields["reasoning_content"].is_true();
}

std::size_t echo_length(const std::vector<Message>& prompt, const std::vector<Message>& whole) {
  if (whole.empty() || whole[0].role == "assistant") return 0;
  auto after = whole.begin();
  for (const Message& turn : prompt) {
    after = std::find_if(after, whole.end(), [&](const Message& other) {
      return other.role == turn.role && other.content == turn.content;
    });
    if (after == whole.end()) return 0;
    ++after;
  }
  return after - whole.begin();
}

Value wrapped_tools(const Value& tools) {
  if (tools.is_null()) return tools;
  std::vector<Value> list = tools.items();
  for (Value& tool : list) {
    if (tool["function"].is_null() && tool["type"].is_null())
      tool = Value::dict({Value("type"), Value("function")}, {Value("function"), tool});
  }
  return Value::list(std::move(list));
}

void account_for_turn_fields(const std::vector<Message>& messages, std::string_view source,
                             FieldTally& tally) {
  for (const Message& message : messages) {
    for (const RecordFields fields(message.fields, {}); const RecordField& field : fields.all()) {
      // The template's own checks see to these.
      if (jinja::is_among(field.key, " content tool_calls reasoning reasoning_content thinking "))
        continue;
      if (!field.is_filled() || names_field(source, field.name)) continue;
      if (jinja::is_among(field.key, " tools functions function_calls documents context ")) {
        reject(
            R"(the chat template does not read a turn's "{0}"; --ignore-field "{0}" leaves it out)",
            field.name);
      }
      tally.add(FieldRole::kNone, "turn." + field.name);
    }
  }
}

}  // namespace kiln
