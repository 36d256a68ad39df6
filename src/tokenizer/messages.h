#pragma once

// The messages of a chat, from the forms that data sets and clients give them.

#include "tokenizer/jinja/value.h"

namespace kiln {

struct Message {
  std::string role;                      ///< system, user, assistant or tool.
  std::optional<std::string> content{};  ///< A turn that only calls tools may have none.
  jinja::Value fields{};                 ///< A dict of the rest, such as `tool_calls`.
  bool scored = true;                    ///< If false, an assistant's turn is context only.
};

/// Returns system, user, assistant or tool for any of their usual names, and rejects others.
[[nodiscard]] std::string role_named(const std::string& name);

/// Reads a list of objects with `role` and `content`, or with ShareGPT's `from` and `value`, or
/// such a list as JSON in a string. `jinja::parse_json` makes a value of JSON text.
[[nodiscard]] std::vector<Message> read_messages(const jinja::Value& list);

/// Reads a list of tools' schemas, or such a list as JSON in a string. With none, it is undefined.
[[nodiscard]] jinja::Value read_tools(const jinja::Value& list);

/// Reads `chat_template_kwargs`: an object of variables for the template, such as
/// `enable_thinking`, or such an object as JSON in a string. With none, it is undefined.
[[nodiscard]] jinja::Value read_template_variables(const jinja::Value& object);

}  // namespace kiln
