#pragma once

// A request's settings as JSON, under OpenAI's names. The server and `--prompts` both take them.

#include "infer/completion.h"
#include "infer/sampling_defaults.h"
#include "system/json.h"

namespace kiln {

/// Returns the field, or null if it is absent or is JSON's null.
[[nodiscard]] const ParsedJson* given_field(const ParsedJson& object, const char* name);
/// Each rejects a value of another type, or out of the range.
[[nodiscard]] std::optional<int64_t> whole_field(const ParsedJson& object, const char* name,
                                                 int64_t low, int64_t high);
[[nodiscard]] bool flag_field(const ParsedJson& object, const char* name);

/// `neutral` has a list for each field that kiln lacks, of the values that ask for nothing. Rejects
/// an object that gives one of those fields another value.
void reject_unless_neutral(const ParsedJson& object, const ParsedJson& neutral);

/// Returns `choice` with the values that the object has. generation_config.json has the same names.
[[nodiscard]] SamplingChoice read_sampling(const ParsedJson& object, SamplingChoice choice = {});

/// Overrides the request's length, sampling and stop texts with those that the object has. A
/// sampling value that it lacks comes from `flags`, or else from `defaults`. It rejects the fields
/// that would change an answer and that kiln lacks, such as `min_tokens`.
void read_request_settings(const ParsedJson& object, const SamplingDefaults& defaults,
                           const SamplingChoice& flags, CompletionRequest& request);
/// The fields that `read_request_settings` reads or rejects.
[[nodiscard]] std::vector<std::string> request_setting_names();

void check_stop_texts(const std::vector<std::string>& texts);

}  // namespace kiln
