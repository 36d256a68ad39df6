#pragma once

// A target for the fuzzer: the Jinja parser and interpreter, and the masks that follow from them.

#include <stdexcept>

#include "tokenizer/chat_template.h"
#include "tokenizer/jinja/parse_json.h"

namespace kiln::test {

inline constexpr std::string_view kSampleTemplate =
    R"({%- macro show(x, n=2) %}{{ x | tojson(indent=n) ~ (x | dictsort)[::-1] }}{% endmacro %}
{%- set ns = namespace(last=messages | length - 1, seen=[]) %}{# A comment. #}
{{ strftime_now('%d') }}{% for tool in tools or [] %}{{ show(tool) }}{% endfor %}
{% for m in messages if m.role not in ('a', "b\x41") %}
  {%- if m.content is not string and loop.index0 % 2 == 0 %}{% continue %}
  {%- elif ns.last < -0.5 %}{{ raise_exception({'a': none}.get('a')) }}{% endif %}
  {%- set ns.seen = ns.seen + m.tool_calls | selectattr('id') | map(attribute='id') | list %}
  {%- set text %}{{ m['content'].split('</think>')[-1].lstrip(' ') | upper }}{% endset %}
  {%- set calls = m.tool_calls | tojson if m.tool_calls else '' %}
  {{- m.role + ': ' + text | trim + calls + eos_token if range(3)[1] // 1 else '' }}
{% endfor %}
{% if add_generation_prompt %}assistant: {% endif %})";

/// Whatever the template is, a mask must be as long as its ids.
inline void use_chat_template(const Path& file) {
  static const Tokenizer tokenizer = Tokenizer::bytes();
  static const jinja::Value chat = jinja::parse_json(R"({"tools": [{"name": "f", "n": [1.5]}],
    "messages": [{"role": "user", "content": " é <|endoftext|>"},
                 {"role": "assistant", "content": "a</think> b", "tool_calls": [{"name": "f"}]},
                 {"role": "tool", "content": "3"}, {"role": "assistant", "content": "世界"}]})");
  ChatTemplate chat_template(tokenizer, file, "2025-01-31");
  for (const Example& example : chat_template.examples(read_messages(chat["messages"]),
                                                       chat["tools"], {}, TrainOn::kAssistant)) {
    if (example.ids.size() != example.scored.size()) throw std::logic_error("the mask is off");
  }
}

}  // namespace kiln::test
