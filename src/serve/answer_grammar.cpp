#include "serve/answer_grammar.h"
#include <algorithm>
#include "infer/json_schema.h"

namespace kiln::serve {
namespace {

// These make the parts of one of XGrammar's structural tags.

Json exactly(std::string_view text) { return {{"type", "const_string"}, {"value", text}}; }
Json matching(std::string_view pattern) { return {{"type", "regex"}, {"pattern", pattern}}; }
Json in_sequence(const std::vector<Json>& parts) {
  return {{"type", "sequence"}, {"elements", parts}};
}
Json one_of(const std::vector<Json>& choices) { return {{"type", "or"}, {"elements", choices}}; }
Json maybe(const Json& part) { return {{"type", "optional"}, {"content", part}}; }
Json enclosed(std::string_view begin, const Json& content, std::string_view end) {
  return {{"type", "tag"}, {"begin", begin}, {"content", content}, {"end", end}};
}
Json any_text() { return {{"type", "any_text"}}; }
Json short_gap() { return matching("[ \\n]{0,4}"); }

/// A model that would rather not go on tends to write white space without end, so that is limited.
Json value_of(const Json& schema, std::string_view style = "json") {
  return {{"type", "json_schema"},
          {"json_schema", schema},
          {"style", style},
          {"max_whitespace_cnt", 24}};
}

Json any_object() { return {{"type", "object"}, {"additionalProperties", true}}; }

Json after_reasoning(const ReplyFormat& reply, const Json& answer) {
  if (reply.has_channels) {
    const Json analysis = enclosed("<|channel|>analysis<|message|>", any_text(), "<|end|>");
    return in_sequence({maybe(in_sequence({analysis, exactly("<|start|>assistant")})), answer});
  }
  if (reply.reasoning == nullptr) return answer;
  const Json block = in_sequence({enclosed(reply.starts_in_reasoning ? "" : reply.reasoning->open,
                                           any_text(), reply.reasoning->close),
                                  short_gap()});
  return in_sequence({reply.starts_in_reasoning ? block : maybe(block), answer});
}

Json content_of(const Json& schema, const ReplyFormat& reply) {
  if (!reply.has_channels) return value_of(schema);
  return in_sequence({exactly("<|channel|>final"), maybe(exactly(" <|constrain|>json")),
                      exactly("<|message|>"), value_of(schema)});
}

Json arguments_of(const std::string& name, const ToolParameters& tool) try {
  if (tool.schema.is_null()) return {{"type", "object"}, {"additionalProperties", false}};
  Json schema = checked_schema(tool.schema);
  schema.emplace("type", "object");
  if (schema["type"] != "object") reject("the schema's type must be object");
  return schema;
} catch (const InputError& error) {
  reject("the tool {}: {}", name, error.what());
}

/// A call of each tool that may be called.
std::vector<Json> single_calls(const Demands& demands, const ReplyFormat& reply,
                               const CallSyntax& syntax) {
  constexpr std::size_t kMostTools = 128;
  if (reply.tools.size() > kMostTools)
    reject("there are {} tools, and calls can be held to {}", reply.tools.size(), kMostTools);
  std::vector<Json> calls;
  for (const auto& [name, tool] : reply.tools) {
    if (!demands.tool.empty() && name != demands.tool) continue;
    if (!std::ranges::all_of(name, [](uint8_t c) {
          return std::isalnum(c) != 0 || c == '_' || c == '-' || c == '.';
        }))
      reject("the tool {} has more in its name than letters, digits, _, - and .",
             excerpt(ParsedJson(name)));
    calls.push_back(enclosed(
        syntax.before_name + name + syntax.after_name,
        value_of(demands.all_are_strict || tool.is_strict ? arguments_of(name, tool) : any_object(),
                 reply.calls->style),
        syntax.after_arguments));
  }
  return calls;
}

Json only_calls(const std::vector<Json>& calls, const Demands& demands, const ReplyFormat& reply) {
  Json call = one_of(calls);
  if (reply.has_channels)
    return in_sequence({maybe(exactly("<|channel|>commentary")), exactly(" "), call});
  if (reply.takes_one_call || reply.calls->is_whole_answer || !demands.tool.empty()) return call;
  return in_sequence({call, {{"type", "star"}, {"content", in_sequence({short_gap(), call})}}});
}

/// Any text, in which a call that has begun must go on as one of `calls`.
Json text_or_calls(const std::vector<Json>& calls, const ReplyFormat& reply) {
  if (reply.calls->is_whole_answer)
    return one_of({one_of(calls), matching(R"([^{< \t\r\n][\s\S]*)")});
  return {{"type", "triggered_tags"},
          {"triggers", Json::array({reply.calls->marks[0]})},
          {"tags", calls}};
}

}  // namespace

Demands read_demands(const jinja::Value& request) {
  Demands demands;
  const jinja::Value format = request["response_format"];
  if (const std::string type = format["type"].bytes(); type == "json_object") {
    demands.schema = any_object();
  } else if (type == "json_schema") {
    const jinja::Value schema = format["json_schema"]["schema"];
    if (schema.is_null()) reject("response_format has no json_schema.schema");
    demands.schema = checked_schema(schema);
  } else if (!format.is_null() && type != "text") {
    reject("response_format must have the type text, json_object or json_schema");
  }
  const jinja::Value choice = request["tool_choice"];
  demands.tool = choice["function"]["name"].bytes();
  demands.must_call = choice.bytes() == "required" || !demands.tool.empty();
  if (!demands.must_call && !choice.is_null() && choice.bytes() != "none" &&
      choice.bytes() != "auto")
    reject("tool_choice must be none, auto or required, or name a function");
  return demands;
}

std::optional<GrammarSource> answer_grammar(const Demands& demands, const ReplyFormat& reply,
                                            const std::optional<CallSyntax>& syntax) {
  const bool has_strict =
      std::ranges::any_of(reply.tools, [](const auto& tool) { return tool.second.is_strict; });
  if (!demands.schema && !demands.must_call && !has_strict) return std::nullopt;
  const bool may_call = demands.must_call || reply.calls != nullptr;
  if (may_call && !syntax)
    reject(
        "tool_choice, strict, or response_format beside tools would constrain a call, which kiln "
        "cannot do in this model's chat template");
  if (demands.must_call &&
      (demands.tool.empty() ? reply.tools.empty() : !reply.tools.contains(demands.tool)))
    reject("tool_choice demands a call of a tool that is not among the tools");

  const std::vector<Json> calls =
      may_call && syntax ? single_calls(demands, reply, *syntax) : std::vector<Json>();
  std::vector<Json> choices;
  if (demands.schema && !demands.must_call) choices.push_back(content_of(*demands.schema, reply));
  if (may_call)
    choices.push_back(demands.schema || demands.must_call ? only_calls(calls, demands, reply)
                                                          : text_or_calls(calls, reply));
  GrammarSource source{
      to_line({{"type", "structural_tag"}, {"format", after_reasoning(reply, one_of(choices))}}),
      may_call && (reply.calls->style != "json" || !(demands.schema || demands.must_call))};
  if (source.structural_tag.size() > 4 * kLargestSchema)
    reject("the schemas are too large together; the limit is {} KiB with the tools' names",
           4 * kLargestSchema >> 10U);
  return source;
}

}  // namespace kiln::serve
