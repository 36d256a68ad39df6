#include "tokenizer/chat_renderer.h"

#include "core/check.h"
#include "system/log.h"
#include "tokenizer/hf_folder.h"
#include "tokenizer/jinja/builtins.h"
#include "tokenizer/jinja/interpreter.h"
#include "tokenizer/jinja/parse_json.h"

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

Value message_value(const Message& message, jinja::Origin origin) {
  // The role counts as the template's own text, since some build a special token from it.
  if (!jinja::is_among(message.role, " system user assistant tool "))
    reject("the role \"{:.40}\" is unknown", message.role);
  Value result = Value::dict({Value("role")}, {Value(message.role)});
  if (message.content) {
    if (utf8_length(*message.content) < message.content->size())
      reject("the {}'s message is not UTF-8", message.role);
    result.assign(Value("content"), jinja::Text(*message.content, origin));
  }
  const Value fields = message.fields.with_origin(origin);
  for (std::size_t i = 0; i < fields.keys().size(); ++i)
    result.assign(fields.keys()[i], fields.items()[i]);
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
}

ChatRenderer::Parsed ChatRenderer::parsed(const std::string& source) const try {
  return {jinja::parse(source), source.find("tool_calls") != std::string::npos};
} catch (const InputError& error) {
  reject("{}, {}", name_, error.what());
}

const ChatRenderer::Parsed& ChatRenderer::template_for(const Value& tools) const {
  return tools.is_null() ? templates_.front() : templates_.back();
}

jinja::Text ChatRenderer::render(std::span<const Message> messages, const Value& tools,
                                 bool add_generation_prompt) const {
  if (messages.empty() || messages.size() >= kToolsOrigin)
    reject("a chat has {} messages; expected 1 to {}", messages.size(), kToolsOrigin - 1);
  std::vector<Value> list;
  for (const Message& message : messages)
    list.push_back(message_value(message, static_cast<jinja::Origin>(list.size() + 1)));
  const Value variables = Value::dict(special_tokens_.keys(), special_tokens_.items());
  variables.assign(Value("messages"), Value::list(std::move(list)));
  variables.assign(Value("tools"),
                   tools.is_null() ? Value::none() : tools.with_origin(kToolsOrigin));
  variables.assign(Value("documents"), Value::none());
  variables.assign(Value("add_generation_prompt"), Value::boolean(add_generation_prompt));
  try {
    return jinja::render(template_for(tools).root, variables, date_);
  } catch (const InputError& error) {
    reject("{}, {}", name_, error.what());
  }
}

void ChatRenderer::check_complete(std::span<const Message> messages, const Value& tools,
                                  const jinja::Text& text) const {
  std::vector<uint8_t> is_written(messages.size() + 2);
  for (const jinja::Origin origin : text.origins)
    is_written[std::min<std::size_t>(origin % jinja::kGenerated, messages.size() + 1)] = 1;
  const auto refuse = [&](const std::string& part) {
    reject("{} leaves out {}; --chat-template FILE gives another template", name_, part);
  };
  if (!tools.is_null() && is_written.back() == 0) refuse("the tools");
  for (std::size_t i = 0; i < messages.size(); ++i) {
    const Message& message = messages[i];
    if (!message.fields["tool_calls"].is_null() && !template_for(tools).reads_tool_calls)
      refuse(fmt::format("the tool calls of message {}", i + 1));
    const bool has_text = !jinja::stripped(message.content.value_or(""), true, false).empty() ||
                          message.fields["content"].is(Kind::kDict);
    // Templates drop earlier turns' reasoning on purpose, and that may be all that a turn has.
    if (!has_text || is_written[i + 1] != 0 || message.role == "assistant") continue;
    if (message.role != "system") refuse(fmt::format("message {}, the {}'s", i + 1, message.role));
    notice_once(name_ + " leaves out a system message");
  }
}

}  // namespace kiln
