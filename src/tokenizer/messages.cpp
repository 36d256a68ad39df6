#include "tokenizer/messages.h"

#include "core/check.h"
#include "core/parse.h"
#include "tokenizer/jinja/builtins.h"
#include "tokenizer/jinja/parse_json.h"

namespace kiln {
namespace {

using jinja::Kind;
using jinja::Value;

/// Tables hold lists as JSON in a string.
Value as_list(const Value& value, std::string_view what) {
  Value list = value.is(Kind::kString) ? jinja::parse_json(value.bytes()) : value;
  if (!list.is(Kind::kList)) {
    reject("expected a list of {}, found {}", what,
           value.is(Kind::kString) ? "a string that is no JSON list" : value.described());
  }
  for (const Value& item : list.items()) {
    if (!item.is(Kind::kDict))
      reject("expected a list of {}, each an object; found {} in it", what, item.described());
  }
  return list;
}

bool is_absent(const Value& list) {
  return list.is_null() || (list.is(Kind::kString) && list.bytes().empty());
}

std::string role_in(const Value& name) {
  if (!name.is(Kind::kString)) reject(R"(expected a string in "role" or "from")");
  return role_named(name.bytes());
}

std::string text_of_content(const Value& content) {
  if (content.is(Kind::kString)) return content.bytes();
  if (!content.is(Kind::kList))
    reject("expected a string as its content, found {}", content.described());
  std::string text;
  for (const Value& part : content.items()) {
    if (!part["text"].is(Kind::kString)) {
      reject(R"(kiln reads only text, and a part of its content, of type "{:.40}", has no "text")",
             part["type"].bytes());
    }
    text += part["text"].bytes();
  }
  return text;
}

Value with_field(const Value& dict, std::string_view key, const Value& item) {
  Value copy = Value::dict(dict.keys(), dict.items());
  copy.assign(Value(key), item);
  return copy;
}

/// Templates expect a call's name and arguments under "function", and the arguments as an object.
/// OpenAI's format has them as JSON in a string, which `tojson` would put in quotes.
Value checked_call(const Value& call) {
  const bool is_bare = call["function"].is_null();
  Value function = is_bare ? call : call["function"];
  if (!function["name"].is(Kind::kString)) reject("a tool call has no name");
  Value arguments = function["arguments"];
  if (is_absent(arguments)) arguments = Value::dict({}, {});
  if (arguments.is(Kind::kString)) arguments = jinja::parse_json(arguments.bytes());
  if (!arguments.is(Kind::kDict))
    reject("the arguments of the call to {:.40} are no JSON object", function["name"].bytes());
  function = with_field(function, "arguments", arguments);
  return with_field(is_bare ? with_field(function, "type", Value("function")) : call, "function",
                    function);
}

Value other_fields(const Value& object) {
  Value fields = Value::dict({}, {});
  for (std::size_t i = 0; i < object.keys().size(); ++i) {
    if (!object.items()[i].is_null() &&
        !jinja::is_among(object.keys()[i].bytes(), " role from content value weight tool_calls "))
      fields.assign(object.keys()[i], object.items()[i]);
  }
  if (!fields["function_call"].is_null())
    reject(R"(kiln does not read "function_call"; give the call in a list, as "tool_calls")");
  if (!is_absent(object["tool_calls"])) {
    std::vector<Value> calls = as_list(object["tool_calls"], "tool calls").items();
    for (Value& call : calls) call = checked_call(call);
    if (!calls.empty()) fields.assign(Value("tool_calls"), Value::list(std::move(calls)));
  }
  // Transformers offers the reasoning under both of the names that templates read.
  for (const char* name : {"reasoning_content", "thinking", "reasoning"}) {
    if (fields[name].is_null()) continue;
    fields.assign(Value("reasoning_content"), fields[name]);
    if (fields["thinking"].is_null()) fields.assign(Value("thinking"), fields[name]);
    break;
  }
  return fields;
}

Message message_from(const Value& object) {
  const auto either = [&](const char* name, const char* other) {
    return object[name].is_null() ? object[other] : object[name];
  };
  Message message{role_in(either("role", "from")), std::nullopt, other_fields(object)};
  const Value content = either("content", "value");
  const bool is_parts = content.is(Kind::kList) && content.is_true() &&
                        !content.items()[0]["type"].is_null() &&
                        !content.items()[0]["text"].is_null();
  if (content.is_null()) {
    if (message.role != "assistant") reject("the {}'s content is null or missing", message.role);
    if (message.fields["tool_calls"].is_null()) message.content = "";
  } else if (message.role == "tool" && !content.is(Kind::kString) && !is_parts) {
    message.fields.assign(Value("content"), content);
  } else {
    message.content = text_of_content(content);
  }
  if (const Value weight = object["weight"]; !weight.is_null()) {
    if (weight != Value::integer(0) && weight != Value::integer(1))
      reject("its weight must be 0 or 1");
    message.scored = weight.is_true();
  }
  return message;
}

}  // namespace

std::string role_named(const std::string& name) {
  const std::string role = lower_case(jinja::stripped(name, true, true));
  if (jinja::is_among(role, " system developer ")) return "system";
  if (jinja::is_among(role, " user human ")) return "user";
  if (jinja::is_among(role, " assistant gpt chatgpt model bot ")) return "assistant";
  if (jinja::is_among(role, " tool ipython function observation ")) return "tool";
  reject("the role \"{:.40}\" is unknown; expected system, user, assistant or tool", name);
}

std::vector<Message> read_messages(const Value& list) {
  std::vector<Message> messages;
  for (const Value objects = as_list(list, "messages"); const Value& object : objects.items()) {
    try {
      messages.push_back(message_from(object));
    } catch (const InputError& error) {
      reject("message {}: {}", messages.size() + 1, error.what());
    }
  }
  return messages;
}

Value read_tools(const Value& list) {
  if (is_absent(list)) return {};
  const Value tools = as_list(list, "tools");
  return tools.is_true() ? tools : Value();
}

Value read_template_variables(const Value& object) {
  if (is_absent(object)) return {};
  const Value variables = object.is(Kind::kString) ? jinja::parse_json(object.bytes()) : object;
  if (!variables.is(Kind::kDict)) {
    reject("expected a JSON object as chat_template_kwargs, found {}",
           object.is(Kind::kString) ? "a string that is none" : object.described());
  }
  // Transformers takes these as arguments of its own, so they never reach a template as given.
  for (const Value& name : variables.keys()) {
    if (jinja::is_among(
            name.bytes(),
            " messages tools add_generation_prompt continue_final_message chat_template "))
      reject("chat_template_kwargs cannot set \"{}\"", name.bytes());
  }
  return variables.is_true() ? variables : Value();
}

}  // namespace kiln
