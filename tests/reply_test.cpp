// The server's reading of reasoning and tool calls. test_serve_tools.py has the real templates.

#include "serve/reply.h"

#include <gtest/gtest.h>

#include "tokenizer/jinja/parse_json.h"

namespace kiln::test {
namespace {

using serve::ReplyFormat;
using serve::ReplyPart;
using serve::ToolCall;

enum Format : uint8_t { kHermes, kXml, kGemma, kOlmo, kMistral, kLlama, kChannels };

constexpr ReasoningMarks kThink{"<think>", "</think>", "\n", "\n\n"};

ReplyFormat with_calls(Format format) {
  return {
      .reasoning = &kThink,
      .calls = &serve::all_call_formats()[format],
      .tools = serve::offered_tools(jinja::parse_json(R"([{"function": {"name": "f", "parameters":
              {"properties": {"s": {"type": "string"}, "n": {"type": "integer"},
               "o": {"anyOf": [{"type": "string"}, {"type": "null"}]},
               "r": {"$ref": "#/$defs/R"}, "c": {"$ref": "#/$defs/C"}},
              "$defs": {"R": {"enum": ["1", "2"]}, "C": {"allOf": [{"$ref": "#/$defs/C"}]}}}}}])"))};
}

ReplyPart in_pieces(const ReplyFormat& format, std::string_view text, std::size_t size) {
  serve::ReplySplitter splitter(format);
  ReplyPart all;
  for (std::size_t at = 0; at <= text.size(); at += size) {
    const ReplyPart part = splitter.push(text.substr(at, size), at + size > text.size());
    all.reasoning += part.reasoning;
    all.content += part.content;
    all.calls.insert(all.calls.end(), part.calls.begin(), part.calls.end());
  }
  return all;
}

void expect_reply(const ReplyFormat& format, std::string_view text, const ReplyPart& expected) {
  for (std::size_t size = 1; size <= text.size() + 1; ++size) {
    const ReplyPart found = in_pieces(format, text, size);
    ASSERT_EQ(found.reasoning, expected.reasoning) << text << " in pieces of " << size;
    ASSERT_EQ(found.content, expected.content) << text << " in pieces of " << size;
    ASSERT_EQ(found.calls.size(), expected.calls.size()) << text << " in pieces of " << size;
    for (std::size_t i = 0; i < found.calls.size(); ++i)
      ASSERT_EQ(found.calls[i], expected.calls[i]) << found.calls[i].arguments;
  }
}

TEST(Reply, ReasoningIsSetApartOnlyAtTheStart) {
  ReplyFormat format{&kThink};
  expect_reply(format, "\n<think>\na < b\n\nc\n</think>\n\nSo. \n", {"a < b\n\nc", "So. \n"});
  expect_reply(format, "<think>\ncut </thi", {"cut </thi"});
  expect_reply(format, "<think>\n\n</think>\n\nSo.", {"", "So."});
  for (const char* text : {" <thin", " Write <think> and </think>.", "", " "})
    expect_reply(format, text, {"", text});
  format.starts_in_reasoning = true;
  expect_reply(format, "Hm\n</think>\n\nSay </think>", {"Hm", "Say </think>"});
  expect_reply({}, "<think>a</think>b", {"", "<think>a</think>b"});
}

TEST(Reply, TextAroundCallsIsKept) {
  const std::string call = "<tool_call>\n{\"name\": \"f\", \"arguments\": {}}\n</tool_call>";
  const ToolCall f{"f", "{}"};
  ReplyFormat format = with_calls(kHermes);
  expect_reply(format, "<think>" + call + "</think>\n\n" + call + "\n" + call + "\n",
               {call, "", {f, f}});
  expect_reply(format, "Look: \n" + call + " Done.", {"", "Look: Done.", {f}});
  expect_reply(format, call + "\n<tool_call>\n{", {"", "\n<tool_call>\n{", {f}});
  format.takes_one_call = true;
  expect_reply(format, call + call, {"", "", {f}});
}

TEST(Reply, ChannelsAreTakenApart) {
  ReplyFormat format = with_calls(kChannels);
  format.has_channels = true;
  const std::string thought = "<|channel|>analysis<|message|>a <| b<|end|><|start|>assistant";
  expect_reply(format, thought + "<|channel|>final<|message|>So.", {"a <| b", "So."});
  expect_reply(format, thought + "<|channel|>fin", {"a <| b"});
  const ToolCall f{"f", R"({"n":1})"};
  expect_reply(format, R"( to=functions.f<|channel|>commentary json<|message|>{"n": 1})",
               {"", "", {f}});
  expect_reply(format,
               thought + "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant" +
                   R"(<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n": 1})",
               {"a <| b", "Looking.", {f}});
  expect_reply(format, thought + R"( to=functions.f<|message|>{"n": )", {"a <| b", R"({"n": )"});
  expect_reply(format, " to be, with no header", {"", " to be, with no header"});
}

TEST(Reply, ACallThatCannotBeReadStaysText) {
  for (const auto& [format, text] : std::vector<std::pair<Format, std::string>>{
           {kHermes, "A <tool_ca"},
           {kHermes, R"(A <tool_call>{"name": "other", "arguments": {}}</tool_call> )"},
           {kHermes, R"(<tool_call>{"name": "f", "arguments": [1]}</tool_call>)"},
           {kHermes, R"(<tool_call>{"name": "f", "args": {"n": 1}}</tool_call>)"},
           {kHermes, "<tool_call>{\"name\": \"f\", \"arguments\": {\"n\": [1\n2]}}</tool_call>"},
           {kHermes, R"(<tool_call>{"name": "f", "arguments": {"n": [1}]}</tool_call>)"},
           {kXml, "<tool_call><function=f><parameter=s>cut"},
           {kGemma, "<|tool_call>call:f{s:bare}<tool_call|>"},
           {kOlmo, "<function_calls>f(n=1+2)</function_calls>"},
           {kMistral, R"([TOOL_CALLS]f[ARGS]{"n": 1)"},
           {kLlama, R"({"name": "Ada", "age": 36})"},
           {kLlama, R"(Try {"name": "f", "parameters": {}})"}})
    expect_reply(with_calls(format), text, {"", text});
}

TEST(Reply, ArgumentsKeepTheirTypesDigitsAndOrder) {
  const auto expect_arguments = [](Format format, std::string_view text, const char* json) {
    expect_reply(with_calls(format), text, {"", "", {{"f", json}}});
  };
  expect_arguments(kHermes,
                   R"(<tool_call>{"arguments": {"s": "</tool_call>\"\u00e5",
                      "n": 123456789012345678901234567890}, "name": "f"}</tool_call>)",
                   R"({"s":"</tool_call>\"\u00e5","n":123456789012345678901234567890})");
  expect_arguments(kHermes, R"(<tool_call>{"name": "f", "arguments": "{\"n\": 1}"}</tool_call>)",
                   R"({"n":1})");
  expect_arguments(
      kXml,
      "<tool_call>\n<function=f>\n<parameter=s>\n007\n\n</parameter>\n<parameter=n>\n7\n"
      "</parameter>\n<parameter=o>\nNone\n</parameter>\n<parameter=x>\n12:30\n"
      "</parameter>\n</function>\n</tool_call>",
      R"({"s":"007\n","n":7,"o":null,"x":"12:30"})");
  expect_arguments(kXml, "<tool_call><function=f><parameter=o>7</parameter></function></tool_call>",
                   R"({"o":"7"})");
  expect_arguments(kXml,
                   "<tool_call><function=f><parameter=r>1</parameter><parameter=c>1</parameter></"
                   "function></tool_call>",
                   R"({"r":"1","c":1})");
  expect_arguments(kGemma,
                   R"(<|tool_call>call:f{s:<|"|>a\b, "c"}<|"|>,x:{y:[-1.5,true]}}<tool_call|>)",
                   R"({"s":"a\\b, \"c\"}","x":{"y":[-1.5,true]}})");
  expect_arguments(kOlmo, R"(<function_calls>f(s='it\'s "x"', x=[None, False])</function_calls>)",
                   R"({"s":"it's \"x\"","x":[null,false]})");
  expect_arguments(kMistral, R"([TOOL_CALLS] [{"name": "f", "arguments": {"n": 1}, "id": "a"}])",
                   R"({"n":1})");
  expect_arguments(kLlama, R"( <|python_tag|>{"name": "f", "parameters": {"n": 1}})", R"({"n":1})");
}

}  // namespace
}  // namespace kiln::test
