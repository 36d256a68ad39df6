// Renders templates and chats, for the tests that compare them with Jinja2 and Transformers.
//
//   kiln_chat_probe REQUESTS.json
//
// The file has a list of requests, and a list of answers is printed. A request has a "source" and
// its "variables"; or a "tokenizer", "chats", and optionally a "template" file and a folder to
// "save" to. A chat with "all" is scored whole, and one with "read_back" gets its
// "first_reply". An answer, or a chat's, may be an "error".

#include <algorithm>
#include <cstdio>

#include "core/check.h"
#include "serve/reply.h"
#include "system/log.h"
#include "tokenizer/chat_renderer.h"
#include "tokenizer/chat_template.h"
#include "tokenizer/jinja/format.h"
#include "tokenizer/jinja/interpreter.h"
#include "tokenizer/jinja/parse_json.h"

namespace kiln {
namespace {

using jinja::Value;

template <class T>
Value list_of(const std::vector<T>& numbers) {
  std::vector<Value> items;
  items.reserve(numbers.size());
  for (const T number : numbers) items.push_back(Value::integer(number));
  return Value::list(items);
}

/// An object with the fields that `fill` sets, and the error if it throws one.
template <class Fill>
Value answer_by(const Fill& fill) {
  Value answer = Value::dict({}, {});
  try {
    fill([&](const char* key, const Value& value) { answer.assign(Value(key), value); });
  } catch (const InputError& error) {
    answer.assign(Value("error"), Value(error.what()));
  }
  return answer;
}

/// The first scored turn, as the server would return it.
Value first_reply(const Example& example, const Value& tools, const ChatTemplate& chat,
                  const Tokenizer& tokenizer) {
  const auto first = std::ranges::find(example.scored, 1);
  const auto end = std::find(first, example.scored.end(), 0);
  const std::span<const int32_t> ids = example.ids;
  const std::span prompt = ids.first(first - example.scored.begin());
  serve::ReplyFormat format = serve::ReplyFormat::after(prompt, chat, tokenizer);
  format.calls = serve::CallFormat::of(chat, tokenizer);
  format.tools = serve::offered_tools(tools);
  const serve::ReplyPart reply = serve::ReplySplitter(format).push(
      tokenizer.decode(ids.subspan(prompt.size(), end - first - 1)), true);
  std::vector<Value> calls;
  calls.reserve(reply.calls.size());
  for (const serve::ToolCall& call : reply.calls)
    calls.push_back(Value::list({Value(call.name), Value(call.arguments)}));
  return Value::dict({Value("reasoning"), Value("content"), Value("calls")},
                     {Value(reply.reasoning), Value(reply.content), Value::list(calls)});
}

Value answer_to_chat(const Value& chat, const ChatRenderer& renderer, ChatTemplate& encoder,
                     const Tokenizer& tokenizer) {
  return answer_by([&](const auto& set) {
    const std::vector<Message> messages = read_messages(chat["messages"]);
    const Value tools = read_tools(chat["tools"]);
    const Value variables = read_template_variables(chat["chat_template_kwargs"]);
    set("text", renderer.render({messages, tools, variables}, false));
    const TrainOn train_on = chat["all"].is_true() ? TrainOn::kAll : TrainOn::kAssistant;
    std::vector<Value> examples;
    for (const Example& example : encoder.examples(messages, tools, variables, train_on)) {
      if (examples.empty() && chat["read_back"].is_true())
        set("first_reply", first_reply(example, tools, encoder, tokenizer));

      examples.push_back(Value::dict({Value("ids"), Value("scored")},
                                     {list_of(example.ids), list_of(example.scored)}));
    }
    set("examples", Value::list(examples));
    set("prompt",
        list_of(encoder.prompt({messages.begin(), messages.end() - 1}, tools, variables)));
  });
}

Value answer_to(const Value& request) {
  return answer_by([&](const auto& set) {
    if (!request["source"].is_null()) {
      set("text", jinja::render(jinja::parse(request["source"].bytes()), request["variables"], {}));
      return;
    }
    std::optional<Path> file;
    if (!request["template"].is_null()) file = request["template"].bytes();
    const Tokenizer tokenizer = for_chat(Tokenizer::read(request["tokenizer"].bytes()), file);
    if (!request["save"].is_null()) tokenizer.save(request["save"].bytes());
    const ChatRenderer renderer(tokenizer, {}, "2025-03-09");
    ChatTemplate encoder(tokenizer, {}, "2025-03-09");
    std::vector<Value> chats = request["chats"].items();
    for (Value& chat : chats) chat = answer_to_chat(chat, renderer, encoder, tokenizer);
    set("chats", Value::list(chats));
    set("end_of_turn", Value::integer(encoder.end_of_turn()));
    set("stop_tokens", list_of(tokenizer.stop_tokens()));
  });
}

}  // namespace
}  // namespace kiln

int main(int argc, char** argv) {
  kiln::log_to_stderr();
  try {
    const kiln::MappedFile file(std::vector<std::string>(argv, argv + argc).at(1));
    std::vector<kiln::Value> answers = kiln::jinja::parse_json(file.text()).items();
    for (kiln::Value& request : answers) request = kiln::answer_to(request);
    std::puts(kiln::jinja::to_json(kiln::Value::list(answers)).bytes.c_str());
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "kiln_chat_probe: %s\n", error.what());
    return 1;
  }
}
