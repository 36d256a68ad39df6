#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "core/numeric.h"

namespace kiln {

struct HttpRequest {
  std::string url;
  std::string token{};  ///< Sent to the URL's own host, and to none that it redirects to.
  int64_t connect_seconds = 10;
};

struct HttpResponse {
  int64_t status = 0;                          ///< 0 if no answer came.
  std::string error;                           ///< Why the transfer broke off, if it did.
  std::map<std::string, std::string> headers;  ///< By lower-case name.
  std::string redirect;

  [[nodiscard]] bool ok() const { return error.empty() && status >= 200 && status < 300; }
  [[nodiscard]] bool may_pass() const {
    return !error.empty() || status == 408 || status == 429 || status >= 500;
  }
  [[nodiscard]] std::string header(const std::string& name) const;
  [[nodiscard]] std::string describe() const;
};

/// Follows no redirect.
[[nodiscard]] HttpResponse http_head(const HttpRequest& request);

/// Hands `write` the body from byte `from` on, whether or not the server knows of ranges.
[[nodiscard]] HttpResponse http_get(const HttpRequest& request, int64_t from,
                                    const std::function<void(std::string_view)>& write);

}  // namespace kiln
