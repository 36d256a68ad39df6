#pragma once

// The environment variables of Hugging Face's client, with the meanings that it gives them.

#include <string>

#include "system/file.h"

namespace kiln {

[[nodiscard]] bool hub_is_offline();
/// With no closing slash.
[[nodiscard]] std::string hub_endpoint();
[[nodiscard]] Path hub_cache_folder();
/// Empty if there is none, or if none may be sent.
[[nodiscard]] std::string hub_token();
/// Says what to do about a refusal, by its HTTP status and by whether a token was sent.
[[nodiscard]] std::string hub_token_advice(int64_t status);

}  // namespace kiln
