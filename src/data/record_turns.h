#pragma once

// The turns of a chat as data sets hold them, with their marks for the loss and ShareGPT's calls.

#include "data/example_options.h"
#include "data/record_fields.h"

namespace kiln {

/// Whether a prompt or a completion holds turns, and not text. A table holds turns as JSON in a
/// string, but so does an answer that is JSON, so each needs a known role and its content.
[[nodiscard]] bool holds_turns(const jinja::Value& value);

/// Reads a list of turns or a single one, or either as JSON in a string.
[[nodiscard]] std::vector<Message> read_turns(const jinja::Value& value,
                                              const ExampleOptions& options, FieldTally& tally);

/// Reads turns, or LLaMA-Factory's list of [question, answer].
[[nodiscard]] std::vector<Message> read_history(const jinja::Value& value,
                                                const ExampleOptions& options, FieldTally& tally);

/// All that the assistant says, or else all that it is told.
[[nodiscard]] std::string words_in(const std::vector<Message>& turns, bool of_assistant);
/// Whether a turn has no words, reasoning or calls.
[[nodiscard]] bool is_empty_answer(const Message& message);
/// If `whole` opens by repeating `prompt`, the number of its turns up to the end of that. Else 0.
[[nodiscard]] std::size_t echo_length(const std::vector<Message>& prompt,
                                      const std::vector<Message>& whole);
/// ShareGPT and OpenAI's `functions` list bare functions, which clients send wrapped.
[[nodiscard]] jinja::Value wrapped_tools(const jinja::Value& tools);

/// Counts as unused the fields of turns that the template's `source` never names, and rejects
/// those of them that hold tools, calls or documents.
void account_for_turn_fields(const std::vector<Message>& messages, std::string_view source,
                             FieldTally& tally);

}  // namespace kiln
