#pragma once

#include <cstdlib>
#include <filesystem>
#include <optional>
#include <string>

namespace kiln {

/// Returns an environment variable's value, or nothing if it is unset or empty.
[[nodiscard]] inline std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? std::optional<std::string>(value) : std::nullopt;
}

[[nodiscard]] inline std::filesystem::path user_cache_folder() {
  return environment("XDG_CACHE_HOME").value_or(environment("HOME").value_or(".") + "/.cache");
}

}  // namespace kiln
