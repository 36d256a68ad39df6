#include "serve/tool_calls.h"

#include <algorithm>

#include "system/json.h"
#include "tokenizer/channels.h"
#include "tokenizer/jinja/builtins.h"
#include "tokenizer/jinja/parse_json.h"

namespace kiln::serve {
namespace {

using Calls = std::vector<ToolCall>;

constexpr std::string_view kTag = "<tool_call>";
constexpr std::string_view kEndTag = "</tool_call>";
constexpr std::string_view kGemmaTag = "<|tool_call>";
constexpr std::string_view kOlmoTag = "<function_calls>";
constexpr std::string_view kMistralTag = "[TOOL_CALLS]";
constexpr std::string_view kChannelTag = "to=functions.";
constexpr std::string_view kLlamaTag = "<|python_tag|>";

std::string name_until(LiteralReader& reader, std::string_view mark) {
  return std::string(jinja::stripped(reader.until(mark), true, true));
}

std::string read_object(LiteralReader& reader) {
  reader.expect("{");
  return object_text(reader.members(":", "}"));
}

/// {"name": …, "arguments": {…}}, where Llama says "parameters".
ToolCall read_json_call(LiteralReader& reader) {
  ToolCall call{"", "{}"};
  reader.expect("{");
  for (const auto& [key, json] : reader.members(":", "}")) {
    const std::string text =
        json.starts_with('"') ? ParsedJson::parse(json).get<std::string>() : json;
    if (key == "name") {
      call.name = text;
    } else if (key == "arguments" || key == "parameters") {
      LiteralReader arguments(text);
      call.arguments = read_object(arguments);
      if (!arguments.rest().empty()) reject("the arguments are more than an object");
    } else if (key != "id" && key != "type") {
      reject("a call has the field {}", key);
    }
  }
  return call;
}

/// <tool_call>{…}</tool_call>, as Qwen2.5 and Qwen3 write.
void read_hermes(LiteralReader& reader, const OfferedTools& /*tools*/, Calls& calls) {
  reader.expect(kTag);
  calls.push_back(read_json_call(reader));
  reader.expect(kEndTag);
}

/// The JSON for a parameter's text, in which a string has no quotation marks.
std::string parameter_json(const std::string& key, std::string_view text,
                           const ToolParameters& parameters) {
  const std::string_view bare = jinja::stripped(text, true, true);
  const bool is_null = (bare == "null" || bare == "None") && parameters.nullable.contains(key);
  if (parameters.strings.contains(key) && !is_null)
    return to_line(parameters.free_texts.contains(key) ? text : bare);
  try {
    LiteralReader reader(bare);
    std::string json = reader.value();
    return reader.rest().empty() && !json.starts_with('"') ? json : to_line(text);
  } catch (const InputError&) {
    return to_line(text);
  }
}

/// <tool_call><function=NAME><parameter=KEY>…</parameter></function></tool_call>, as Qwen3.5
/// writes.
void read_xml(LiteralReader& reader, const OfferedTools& tools, Calls& calls) {
  reader.expect(kTag);
  reader.expect("<function=");
  const std::string name = name_until(reader, ">");
  if (!tools.contains(name)) reject("there is no tool {}", name);
  LiteralReader::Members members;
  while (reader.accept("<parameter=")) {
    const std::string key = name_until(reader, ">");
    // One line break at each end belongs to the tags.
    std::string_view text = reader.until("</parameter>");
    if (text.starts_with('\n')) text.remove_prefix(1);
    if (text.ends_with('\n')) text.remove_suffix(1);
    members.emplace_back(key, parameter_json(key, text, tools.at(name)));
  }
  reader.expect("</function>");
  reader.expect(kEndTag);
  calls.push_back({name, object_text(members)});
}

/// <|tool_call>call:NAME{KEY:…}<tool_call|>
void read_gemma(LiteralReader& reader, const OfferedTools& /*tools*/, Calls& calls) {
  reader.expect(kGemmaTag);
  reader.expect("call:");
  calls.push_back({name_until(reader, "{"), object_text(reader.members(":", "}"))});
  reader.expect("<tool_call|>");
}

/// <function_calls>NAME(KEY=…) NAME(…)</function_calls>
void read_olmo(LiteralReader& reader, const OfferedTools& /*tools*/, Calls& calls) {
  reader.expect(kOlmoTag);
  while (!reader.accept("</function_calls>"))
    calls.push_back({name_until(reader, "("), object_text(reader.members("=", ")"))});
}

/// [TOOL_CALLS]NAME[ARGS]{…}, or in older models [TOOL_CALLS][{…}, {…}].
void read_mistral(LiteralReader& reader, const OfferedTools& /*tools*/, Calls& calls) {
  reader.expect(kMistralTag);
  if (!reader.accept("[")) {
    calls.push_back({name_until(reader, "[ARGS]"), read_object(reader)});
    return;
  }
  for (bool has_more = true; has_more; has_more = reader.accept(","))
    calls.push_back(read_json_call(reader));
  reader.expect("]");
}

void read_llama(LiteralReader& reader, const OfferedTools& /*tools*/, Calls& calls) {
  reader.accept(kLlamaTag);
  calls.push_back(read_json_call(reader));
}

/// to=functions.NAME…<|message|>{…}, as gpt-oss writes.
void read_channel(LiteralReader& reader, const OfferedTools& /*tools*/, Calls& calls) {
  reader.expect(kChannelTag);
  const std::string header = name_until(reader, ChannelReader::kMessageMark);
  calls.push_back({header.substr(0, header.find_first_of(" <")), read_object(reader)});
}

constexpr std::array kFormats{CallFormat{{kTag}, read_hermes},
                              CallFormat{{kTag}, read_xml, "qwen_xml"},
                              CallFormat{{kGemmaTag}, read_gemma, "gemma"},
                              CallFormat{{kOlmoTag}, read_olmo, ""},
                              CallFormat{{kMistralTag}, read_mistral},
                              CallFormat{{"{", kLlamaTag}, read_llama, "json", true},
                              CallFormat{{kChannelTag}, read_channel}};

std::vector<jinja::Value> items_of(const jinja::Value& list) {
  return list.is_list() ? list.items() : std::vector<jinja::Value>();
}

/// A property's schema, and those that it refers to or offers. `parameters` is the schema that a
/// `$ref` starts from.
std::vector<jinja::Value> schemas_of(const jinja::Value& schema, const jinja::Value& parameters) {
  constexpr std::size_t kMostSchemas = 256;  // References may go round in a circle.
  std::vector<jinja::Value> reached{schema};
  for (std::size_t next = 0; next < reached.size() && reached.size() < kMostSchemas; ++next) {
    const jinja::Value one = reached[next];
    for (const char* list : {"anyOf", "oneOf", "allOf"})
      std::ranges::copy(items_of(one[list]), std::back_inserter(reached));
    const std::string reference = one["$ref"].bytes();
    for (const std::string table : {"$defs", "definitions"}) {
      if (reference.starts_with("#/" + table + "/"))
        reached.push_back(parameters[table][reference.substr(table.size() + 3)]);
    }
  }
  return reached;
}

/// For the type "string" or "null".
bool allows(const jinja::Value& schema, std::string_view type) {
  const auto is_name = [&](const jinja::Value& name) { return name.bytes() == type; };
  const auto is_instance = [&](const jinja::Value& value) {
    return type == "null" ? value.is_null() : value.is(jinja::Kind::kString);
  };
  return is_name(schema["type"]) || std::ranges::any_of(items_of(schema["type"]), is_name) ||
         std::ranges::any_of(items_of(schema["enum"]), is_instance) ||
         (type == "string" && schema["const"].is(jinja::Kind::kString));
}

/// The call find(what="clay") as the template writes it, or "" if that is not in this format.
std::string sample_call(const CallFormat& format, ChatTemplate chat, const Tokenizer& tokenizer) {
  const jinja::Value sample = jinja::parse_json(R"({
    "tools": [{"type": "function", "function": {"name": "find", "description": "Finds.", "parameters":
      {"type": "object", "properties": {"what": {"type": "string", "description": "A thing"}},
       "required": ["what"]}}}],
    "messages": [
      {"role": "user", "content": "QUESTION"},
      {"role": "assistant", "content": "", "tool_calls": [{"id": "abcdefghi", "type": "function",
        "function": {"name": "find", "arguments": {"what": "clay"}}}]},
      {"role": "tool", "name": "find", "tool_call_id": "abcdefghi", "content": "Here."}]})");
  std::string whole;
  try {
    whole = tokenizer.decode(chat.prompt(read_messages(sample["messages"]), sample["tools"]));
  } catch (const InputError&) {
    return "";  // The template has no place for tools, calls or their results.
  }
  whole.erase(0, whole.find(format.marks[0], whole.find("QUESTION")));
  std::string_view rest = whole;
  if (format.take(rest, offered_tools(sample["tools"])) != Calls{{"find", R"({"what":"clay"})"}})
    return "";
  return std::string(
      jinja::stripped(std::string_view(whole).substr(0, whole.size() - rest.size()), false, true));
}

}  // namespace

OfferedTools offered_tools(const jinja::Value& tools) {
  OfferedTools offered;
  for (const jinja::Value& tool : tools.items()) {
    const jinja::Value function = tool["function"].is_null() ? tool : tool["function"];
    if (function["name"].bytes().empty()) reject("a tool has no name");

    ToolParameters& parameters = offered[function["name"].bytes()];
    parameters.schema = function["parameters"];
    parameters.is_strict = function["strict"].is_true();
    const jinja::Value properties = function["parameters"]["properties"];
    for (std::size_t i = 0; i < properties.keys().size(); ++i) {
      const std::string& key = properties.keys()[i].bytes();
      for (const jinja::Value& schema : schemas_of(properties.items()[i], function["parameters"])) {
        if (allows(schema, "null")) parameters.nullable.insert(key);
        if (!allows(schema, "string")) continue;
        parameters.strings.insert(key);
        if (schema["enum"].is_null() && schema["const"].is_null() && schema["format"].is_null())
          parameters.free_texts.insert(key);
      }
    }
  }
  return offered;
}

const CallFormat* CallFormat::of(const ChatTemplate& chat, const Tokenizer& tokenizer) {
  const auto* found = std::ranges::find_if(kFormats, [&](const CallFormat& format) {
    return !sample_call(format, chat, tokenizer).empty();
  });
  return found == kFormats.end() ? nullptr : found;
}

std::optional<CallSyntax> CallFormat::syntax_in(const ChatTemplate& chat,
                                                const Tokenizer& tokenizer) const {
  if (style.empty()) return std::nullopt;
  const std::string call = sample_call(*this, chat, tokenizer);
  const std::string_view last_mark = style == "qwen_xml" ? "</parameter>" : "}";
  const std::size_t name = call.find("find");
  const std::size_t arguments = call.find_last_of("{<", call.find("what"));
  return CallSyntax{call.substr(0, name), call.substr(name + 4, arguments - name - 4),
                    call.substr(call.find(last_mark, arguments) + last_mark.size())};
}

std::vector<ToolCall> CallFormat::take(std::string_view& text, const OfferedTools& tools) const {
  LiteralReader reader(text);
  Calls calls;
  try {
    read(reader, tools, calls);
  } catch (const InputError&) {
    return {};
  }
  const auto is_offered = [&](const ToolCall& call) { return tools.contains(call.name); };
  if (calls.empty() || !std::ranges::all_of(calls, is_offered)) return {};
  text = reader.rest();
  return calls;
}

std::span<const CallFormat> all_call_formats() { return kFormats; }

}  // namespace kiln::serve
