#pragma once

// The chat in a request to the server or in a record of `--prompts`. Templates print JSON in the
// order of its keys, so these take Jinja's values, which keep it.

#include "tokenizer/messages.h"

namespace kiln {

/// Reads the request's `messages`, and puts its `system` before them. Rejects an empty chat, and a
/// `system` that the messages contradict.
[[nodiscard]] std::vector<Message> read_chat(const jinja::Value& messages,
                                             const jinja::Value& system);
/// Gives a chat this system prompt, unless that is empty or the chat has one.
void add_default_system(std::vector<Message>& chat, const std::string& system);

/// The variables for the template: those of `--chat-template-kwargs`, whose text is `flag`, then
/// the request's `chat_template_kwargs`, and then its `enable_thinking`. A later value wins.
[[nodiscard]] jinja::Value template_variables(const std::string& flag,
                                              const jinja::Value& request = {});

}  // namespace kiln
