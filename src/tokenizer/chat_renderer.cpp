#include "tokenizer/chat_renderer.h"

#include <algorithm>

#include "core/check.h"
#include "tokenizer/hf_folder.h"
#include "tokenizer/jinja/builtins.h"
#include "tokenizer/jinja/interpreter.h"
#include "tokenizer/jinja/parse_json.h"
#include "tokenizer/origins.h"
#include "tokenizer/reasoning.h"

namespace kiln {
namespace {

using jinja::Kind;
using jinja::Value;

std::tm midnight_of(const std::string& date) {
  std::tm time{};
  const char* end = strptime(date.c_str(), "%Y-%m-%d", &time);
  const int day = time.tm_mday;
  timegm(&time);  // It moves a day that the month does not have.
  if (end == nullptr || *end != '\0' || time.tm_mday != day)
    reject("--chat-date is {}; expected a date such as 2025-01-31", date);
  return time;
}

/// `bos_token` and the like, from the config that the tokenizer would be saved with.
Value special_tokens_of(const Tokenizer& tokenizer) {
  Value tokens = Value::dict({}, {});
  const NamedTexts& files = tokenizer.vocabulary().files;
  if (!files.contains(kTokenizerConfigName)) return tokens;
  const Value config = jinja::parse_json(files.at(kTokenizerConfigName));
  for (const Value& group : {config, config["extra_special_tokens"]}) {
    for (const Value& key : group.keys()) {
      const Value entry = group[key.bytes()];
      const Value token = entry.is(Kind::kDict) ? entry["content"] : entry;
      if (key.bytes().ends_with("_token") && token.is(Kind::kString)) tokens.assign(key, token);
    }
  }
  return tokens;
}

/// A call's name and arguments get the origin `own`. Its id and type keep theirs.
Value call_value(const Value& call, jinja::Origin own) {
  const auto marked = [&](const Value& object) {
    Value copy = Value::dict(object.keys(), object.items());
    for (const char* key : {"name", "arguments"}) {
      if (!object[key].is_null()) copy.assign(Value(key), object[key].with_origin(own));
    }
    return copy;
  };
  Value result = marked(call);
  if (call["function"].is(Kind::kDict)) result.assign(Value("function"), marked(call["function"]));
  return result;
}

Value message_value(const Message& message, std::size_t number) {
  // The role counts as the template's own text, since some build a special token from it.
  if (!jinja::is_among(message.role, " system user assistant tool "))
    reject("the role \"{:.40}\" is unknown", message.role);
  const auto origin = [&](MessagePart part) {
    return origin_of(number, message.role == "assistant", part);
  };
  Value result = Value::dict({Value("role")}, {Value(message.role)});
  if (message.content) {
    if (utf8_length(*message.content) < message.content->size())
      reject("the {}'s message is not UTF-8", message.role);
    result.assign(Value("content"), jinja::Text(*message.content, origin(MessagePart::kContent)));
  }
  const Value fields = message.fields.with_origin(origin(MessagePart::kOther));
  for (std::size_t i = 0; i < fields.keys().size(); ++i) {
    const std::string& name = fields.keys()[i].bytes();
    Value value = fields.items()[i];
    if (name == "content") {
      value = value.with_origin(origin(MessagePart::kContent));
    } else if (is_reasoning_field(name)) {
      value = value.with_origin(origin(MessagePart::kReasoning));
    } else if (name == "tool_calls") {
      std::vector<Value> calls = value.items();
      for (Value& call : calls) call = call_value(call, origin(MessagePart::kCalls));
      value = Value::list(std::move(calls));
    }
    result.assign(fields.keys()[i], value);
  }
  return result;
}

}  // namespace

std::string read_template_file(const Path& file) {
  const MappedFile mapped(file);
  return std::string(mapped.text().substr(mapped.text().starts_with(kUtf8Mark) ? 3 : 0));
}

ChatRenderer::ChatRenderer(const Tokenizer& tokenizer, const std::optional<Path>& file,
                           const std::string& date)
    : name_(file ? file->string() : "the model's chat template"),
      date_(midnight_of(date)),
      special_tokens_(special_tokens_of(tokenizer)) {
  const NamedTexts& known = tokenizer.chat_templates();
  if (!file && !known.contains("default"))
    reject("the model has no chat template; --chat-template FILE gives it one");
  templates_.push_back(parsed(file ? read_template_file(*file) : known.at("default")));
  if (!file && known.contains("tool_use")) templates_.push_back(parsed(known.at("tool_use")));
  try {
    std::ignore = render({std::array{Message{"user", "One"}}}, true);
  } catch (const InputError&) {
    no_tools_ = Value::list({});  // Any other fault of the template will show again.
  }
}

ChatRenderer::Parsed ChatRenderer::parsed(const std::string& source) const try {
  return {jinja::parse(source), source};
} catch (const InputError& error) {
  reject("{}, {}", name_, error.what());
}

const ChatRenderer::Parsed& ChatRenderer::template_for(const Value& tools) const {
  return tools.is_null() ? templates_.front() : templates_.back();
}

bool ChatRenderer::mentions(std::string_view text) const {
  return std::any_of(templates_.begin(), templates_.end(),
                     [&](const Parsed& one) { return one.source.find(text) != std::string::npos; });
}

void ChatRenderer::refuse_to_leave_out(std::string_view part) const {
  reject("{} leaves out {}; --chat-template FILE gives another template", name_, part);
}

jinja::Text ChatRenderer::run(const Chat& chat, std::vector<Value> messages,
                              bool add_generation_prompt) const try {
  const Value variables = Value::dict(special_tokens_.keys(), special_tokens_.items());
  variables.assign(Value("documents"), Value::none());
  const Value given = chat.variables.with_origin(kVariablesOrigin);
  for (std::size_t i = 0; i < given.keys().size(); ++i)
    variables.assign(given.keys()[i], given.items()[i]);
  variables.assign(Value("messages"), Value::list(std::move(messages)));
  variables.assign(Value("tools"),
                   chat.tools.is_null() ? no_tools_ : chat.tools.with_origin(kToolsOrigin));
  variables.assign(Value("add_generation_prompt"), Value::boolean(add_generation_prompt));
  return jinja::render(template_for(chat.tools).root, variables, date_);
} catch (const InputError& error) {
  reject("{}, {}", name_, error.what());
}

jinja::Text ChatRenderer::render(const Chat& chat, bool add_generation_prompt) const {
  constexpr std::size_t kMostMessages = 32768;
  const std::span<const Message> messages = chat.messages;
  if (messages.empty() || messages.size() > kMostMessages)
    reject("a chat has {} messages; expected 1 to {}", messages.size(), kMostMessages);
  // A template that knows no tools would fail on a call's null content, with no word of the cause.
  if (!chat.tools.is_null() && !writes_tools()) refuse_to_leave_out("the tools");
  std::vector<Value> list;
  for (const Message& message : messages) {
    list.push_back(message_value(message, list.size() + 1));
    if (!message.fields["tool_calls"].is_null() && !mentions("tool_calls"))
      refuse_to_leave_out(fmt::format("the tool calls of message {}", list.size()));
  }
  const auto opening = std::find_if(messages.begin(), messages.end(),
                                    [](const Message& one) { return one.role != "system"; });
  if (opening == messages.end() || opening->role != "assistant")
    return run(chat, std::move(list), add_generation_prompt);
  try {
    return run(chat, list, add_generation_prompt);
  } catch (const InputError&) {
    // Gemma's and Mistral's templates insist that the user speaks first.
    list.insert(list.begin() + (opening - messages.begin()), message_value({"user", ""}, 0));
    return run(chat, std::move(list), add_generation_prompt);
  }
}

jinja::Text ChatRenderer::prompt(const Chat& chat) const {
  jinja::Text text = render(chat, true);
  check_complete(chat, text);
  return text;
}

void ChatRenderer::check_complete(const Chat& chat, const jinja::Text& text) const {
  std::vector<uint8_t> has_content(chat.messages.size() + 1);
  std::vector<uint8_t> has_calls = has_content;
  bool has_tools = false;
  for (const jinja::Origin origin : text.origins) {
    has_tools = has_tools || unmarked(origin) == kToolsOrigin;
    if (part_of(origin) == MessagePart::kContent) has_content[message_of(origin)] = 1;
    if (part_of(origin) == MessagePart::kCalls) has_calls[message_of(origin)] = 1;
  }
  if (!chat.tools.is_null() && !has_tools) refuse_to_leave_out("the tools");
  for (std::size_t number = 1; number <= chat.messages.size(); ++number) {
    const Message& message = chat.messages[number - 1];
    if (!message.fields["tool_calls"].is_null() && has_calls[number] == 0)
      refuse_to_leave_out(fmt::format("the tool calls of message {}", number));
    const Value result = message.fields["content"];
    const bool has_text = !jinja::stripped(message.content.value_or(""), true, false).empty() ||
                          (result.is(Kind::kDict) && result.is_true());
    // Templates drop earlier turns' reasoning on purpose, and that may be all that a turn has.
    if (!has_text || has_content[number] != 0 || message.role == "assistant") continue;
    // SmolLM3's takes a system prompt of "/no_think" for a switch, and prints none of it.
    if (number == 1 && message.role == "system" && writes_system_prompt(chat)) continue;
    refuse_to_leave_out(fmt::format("message {}, the {}'s", number, message.role));
  }
}

bool ChatRenderer::writes_system_prompt(const Chat& chat) const {
  std::vector<Message> messages(chat.messages.begin(), chat.messages.end());
  messages.front().content = "Be brief.";
  return std::ranges::any_of(render(chat.with(messages), false).origins, [](jinja::Origin origin) {
    return part_of(origin) == MessagePart::kContent && message_of(origin) == 1;
  });
}

}  // namespace kiln
