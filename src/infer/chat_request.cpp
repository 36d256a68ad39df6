#include "infer/chat_request.h"

#include "core/check.h"
#include "tokenizer/jinja/parse_json.h"

namespace kiln {

std::vector<Message> read_chat(const jinja::Value& messages, const jinja::Value& system) {
  std::vector<Message> chat = read_messages(messages);
  if (chat.empty()) reject("messages is empty");
  if (system.is_null()) return chat;
  if (!system.is(jinja::Kind::kString))
    reject("system is {}, expected a string", system.described());
  add_default_system(chat, system.bytes());
  if (!system.bytes().empty() && chat[0].content != system.bytes())
    reject("system differs from the system message in messages; give only one of them");
  return chat;
}

void add_default_system(std::vector<Message>& chat, const std::string& system) {
  if (!system.empty() && chat.at(0).role != "system") chat.insert(chat.begin(), {"system", system});
}

jinja::Value template_variables(const std::string& flag, const jinja::Value& request) {
  std::vector<jinja::Value> names;
  std::vector<jinja::Value> values;
  const auto add = [&](const jinja::Value& kwargs) {
    const jinja::Value variables = read_template_variables(kwargs);
    names.insert(names.end(), variables.keys().begin(), variables.keys().end());
    values.insert(values.end(), variables.items().begin(), variables.items().end());
  };
  if (!flag.empty()) {
    const jinja::Value kwargs = jinja::parse_json(flag);
    if (!kwargs.is(jinja::Kind::kDict))
      reject(
          R"(--chat-template-kwargs: expected a JSON object, such as {{"enable_thinking": false}})");
    add(kwargs);
  }
  add(request["chat_template_kwargs"]);
  if (const jinja::Value thinks = request["enable_thinking"]; !thinks.is_null()) {
    if (!thinks.is(jinja::Kind::kBool))
      reject("enable_thinking is {}, expected true or false", thinks.described());
    add(jinja::Value::dict({jinja::Value("enable_thinking")}, {thinks}));
  }
  return names.empty() ? jinja::Value() : jinja::Value::dict(names, values);
}

}  // namespace kiln
