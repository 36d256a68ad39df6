#include "system/http.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <memory>

#include "core/check.h"
#include "core/parse.h"
#include "system/environment.h"

namespace kiln {
namespace {

class Transfer {
 public:
  explicit Transfer(const HttpRequest& request) {
    if (!curl_) fail("cannot start libcurl");
    set(CURLOPT_URL, request.url.c_str());
    set(CURLOPT_USERAGENT, "kiln");
    set(CURLOPT_ERRORBUFFER, error_.data());
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_CONNECTTIMEOUT, long{request.connect_seconds});
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);  // Bytes a second, below which a transfer has stalled.
    set(CURLOPT_LOW_SPEED_TIME, 6 * long{request.connect_seconds});
    if (!request.token.empty()) {
      set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
      set(CURLOPT_XOAUTH2_BEARER, request.token.c_str());
    }
    // The last one counts. A wheel sets the first, since its libcurl knows no bundle on this
    // machine.
    for (const char* name :
         {"KILN_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE", "CURL_CA_BUNDLE"}) {
      if (const auto bundle = environment(name)) set(CURLOPT_CAINFO, bundle->c_str());
    }
    set(CURLOPT_HEADERFUNCTION, on_header);
    set(CURLOPT_HEADERDATA, this);
    set(CURLOPT_WRITEFUNCTION, on_body);
    set(CURLOPT_WRITEDATA, this);
  }

  HttpResponse head() {
    set(CURLOPT_NOBODY, 1L);
    return perform();
  }

  HttpResponse get(int64_t from, const std::function<void(std::string_view)>& write) {
    write_ = write;
    bytes_to_skip_ = from;
    set(CURLOPT_FOLLOWLOCATION, 1L);
    set(CURLOPT_MAXREDIRS, 10L);
    if (from > 0) set(CURLOPT_RANGE, fmt::format("{}-", from).c_str());
    return perform();
  }

 private:
  template <class T>
  void set(CURLoption option, T value) {
    curl_easy_setopt(curl_.get(), option, value);
  }

  [[nodiscard]] int64_t status() const {
    long code = 0;
    curl_easy_getinfo(curl_.get(), CURLINFO_RESPONSE_CODE, &code);
    return code;
  }

  HttpResponse perform() {
    const CURLcode code = curl_easy_perform(curl_.get());
    if (thrown_) std::rethrow_exception(thrown_);
    if (code != CURLE_OK)
      response_.error = error_[0] != '\0' ? error_.data() : curl_easy_strerror(code);
    response_.status = status();
    const char* redirect = nullptr;
    curl_easy_getinfo(curl_.get(), CURLINFO_REDIRECT_URL, &redirect);
    if (redirect != nullptr) response_.redirect = redirect;
    curl_off_t wait = 0;
    curl_easy_getinfo(curl_.get(), CURLINFO_RETRY_AFTER, &wait);
    response_.retry_after = wait;
    return response_;
  }

  static std::size_t on_header(const char* data, std::size_t /*one*/, std::size_t size,
                               Transfer* self) {
    const std::string_view line(data, size);
    const std::size_t colon = line.find(':');
    if (colon == std::string_view::npos) return size;
    const std::string name = lower_case(line.substr(0, colon));
    const std::size_t first = line.find_first_not_of(" \t", colon + 1);
    const std::size_t last = line.find_last_not_of(" \t\r\n");
    if (first <= last) self->response_.headers[name] = line.substr(first, last + 1 - first);
    return size;
  }

  /// An exception must not pass through libcurl, so it is kept for `perform` to throw.
  static std::size_t on_body(const char* data, std::size_t /*one*/, std::size_t size,
                             Transfer* self) {
    constexpr int64_t kWhole = 200;
    constexpr int64_t kPart = 206;
    std::string_view bytes(data, size);
    if (self->status() != kWhole && self->status() != kPart) return size;
    if (self->status() == kWhole) {
      const int64_t skipped = std::min(self->bytes_to_skip_, std::ssize(bytes));
      self->bytes_to_skip_ -= skipped;
      bytes.remove_prefix(skipped);
    }
    try {
      self->write_(bytes);
      return size;
    } catch (...) {
      self->thrown_ = std::current_exception();
      return 0;
    }
  }

  std::array<char, CURL_ERROR_SIZE> error_{};
  std::unique_ptr<CURL, void (*)(CURL*)> curl_{curl_easy_init(), curl_easy_cleanup};
  HttpResponse response_;
  std::function<void(std::string_view)> write_;
  /// The bytes to drop if the server ignores the range and sends the whole file.
  int64_t bytes_to_skip_ = 0;
  std::exception_ptr thrown_;
};

}  // namespace

std::string HttpResponse::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

std::string HttpResponse::describe() const {
  return error.empty() ? fmt::format("HTTP status {}", status) : error;
}

void start_http() { curl_global_init(CURL_GLOBAL_DEFAULT); }

std::string url_encoded(const std::string& part) {
  const std::unique_ptr<char, void (*)(void*)> text(
      curl_easy_escape(nullptr, part.c_str(), static_cast<int>(part.size())), curl_free);
  if (!text) fail("cannot put {} bytes into a URL", part.size());
  return text.get();
}

HttpResponse http_head(const HttpRequest& request) { return Transfer(request).head(); }

HttpResponse http_get(const HttpRequest& request, int64_t from,
                      const std::function<void(std::string_view)>& write) {
  return Transfer(request).get(from, write);
}

}  // namespace kiln
