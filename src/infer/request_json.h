#pragma once

// A request's settings as JSON, under OpenAI's names. The server and `--prompts` both take them.

#include "infer/completion.h"
#include "system/json.h"
#include "tokenizer/messages.h"

namespace kiln {

/// Returns the field, or null if it is absent or is JSON's null.
[[nodiscard]] const ParsedJson* given_field(const ParsedJson& object, const char* name);
/// Each rejects a value of another type, or out of the range.
[[nodiscard]] std::optional<int64_t> whole_field(const ParsedJson& object, const char* name,
                                                 int64_t low, int64_t high);
[[nodiscard]] bool flag_field(const ParsedJson& object, const char* name);

/// Overrides the request's length, sampling and stop texts with those that the object has. It
/// rejects the fields that would change an answer and that kiln lacks, such as `tools`.
void read_request_settings(const ParsedJson& object, CompletionRequest& request);

[[nodiscard]] std::vector<Message> messages_in(const ParsedJson& list);
void check_stop_texts(const std::vector<std::string>& texts);

}  // namespace kiln
