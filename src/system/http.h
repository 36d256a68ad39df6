#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "core/numeric.h"

namespace kiln {

struct HttpRequest {
  std::string url;
  /// A bearer token. It is not sent on when a redirect leads to another host.
  std::string token{};
  int64_t connect_seconds = 10;
};

struct HttpResponse {
  int64_t status = 0;                          ///< It is 0 if no answer came.
  std::string error;                           ///< Why the transfer broke off, if it did.
  std::map<std::string, std::string> headers;  ///< The names are in lower case.
  std::string redirect;
  int64_t retry_after = 0;  ///< The seconds that the server asks to wait, if it does.

  [[nodiscard]] bool ok() const { return error.empty() && status >= 200 && status < 300; }
  /// Says whether the failure may be temporary, so that a retry is worthwhile.
  [[nodiscard]] bool is_retryable() const {
    return !error.empty() || status == 408 || status == 429 || status >= 500;
  }
  [[nodiscard]] std::string header(const std::string& name) const;
  [[nodiscard]] std::string describe() const;
};

/// Has libcurl and OpenSSL read their settings now, and not at the first request.
void start_http();

/// Percent-encodes one part of a URL.
[[nodiscard]] std::string url_encoded(const std::string& part);

/// Sends a HEAD request. A redirect is reported, and not followed.
[[nodiscard]] HttpResponse http_head(const HttpRequest& request);

/// Passes the body to `write` in pieces, from byte `from` on, even if the server does not support
/// range requests.
[[nodiscard]] HttpResponse http_get(const HttpRequest& request, int64_t from,
                                    const std::function<void(std::string_view)>& write);

}  // namespace kiln
