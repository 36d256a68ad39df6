#include "serve/request_body.h"

#include <utility>

#include "core/format_bytes.h"
#include "serve/http_error.h"

namespace kiln::serve {

void RequestBody::check_size(std::size_t size) {
  if (size > kLongest)
    throw HttpError(Status::kTooLarge, "the body is larger than " + format_bytes(kLongest));
}

void RequestBody::append(std::string_view bytes) {
  constexpr std::size_t kLongestSmall = 64 << 10;
  constexpr std::size_t kMostLargeBytes = 8 * kLongest;
  const std::size_t size = text_.size() + bytes.size();
  check_size(size);
  if (size > kLongestSmall) {
    const std::size_t added = size - std::exchange(counted_, size);
    if (budget_.large_bytes.fetch_add(added) + added > kMostLargeBytes)
      throw HttpError(Status::kUnavailable, "the server is receiving too many large requests");
  }
  text_ += bytes;
}

}  // namespace kiln::serve
