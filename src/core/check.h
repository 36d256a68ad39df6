#pragma once

// Not for .cu files: nvcc cannot compile fmt 9.
#include <fmt/core.h>

#include <utility>

#include "kiln/error.h"

namespace kiln {

/// Throws an InputError, which blames what the user gave.
template <class... Args>
[[noreturn]] void reject(fmt::format_string<Args...> message, Args&&... args) {
  throw InputError(fmt::format(message, std::forward<Args>(args)...));
}

/// Throws an Error, for a run that cannot go on.
template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace kiln
