#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "kiln/error.h"

namespace kiln::serve {

enum class Status : uint16_t {
  kBadRequest = 400,
  kUnauthorized = 401,
  kForbidden = 403,
  kNotFound = 404,
  kLengthRequired = 411,
  kTooLarge = 413,
  kServerError = 500,
  kUnavailable = 503
};

/// Ends a request with this status.
struct HttpError : Error {
  HttpError(Status http_status, const std::string& message, std::string openai_code = {})
      : Error(message), status(http_status), code(std::move(openai_code)) {}

  Status status;
  std::string code;  ///< OpenAI's name for the error, if it has one. Clients branch on it.
};

}  // namespace kiln::serve
