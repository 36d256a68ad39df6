#include "serve/request_record.h"
#include "system/file.h"
#include "system/log.h"

namespace kiln::serve {
namespace {

constexpr std::size_t kLongestRoute = 200;

std::string line_for(const std::string& route, const EndedRequest& request) {
  std::string line = fmt::format("{} {} in {:.3f} s", route, request.status, request.seconds);
  if (request.usage)
    line += fmt::format(", {} tokens in ({} cached), {} out", request.usage->prompt,
                        request.usage->cached, request.usage->completion);
  if (request.first_token_seconds)
    line += fmt::format(", the first after {:.3f} s", *request.first_token_seconds);
  return request.is_cut_short ? line + ", cut short" : line;
}

}  // namespace

RequestRecord::RequestRecord(std::string_view route, Metrics& metrics, bool logs)
    : route_(escaped(route.substr(0, kLongestRoute))), metrics_(metrics), logs_(logs) {}

RequestRecord::~RequestRecord() {
  try {
    const EndedRequest request = ended();
    metrics_.add(request);
    if (logs_) log_line(line_for(route_, request));
  } catch (const std::exception&) {
    return;  // A lack of memory loses the line, and must not end the server.
  }
}

EndedRequest RequestRecord::ended() const {
  const auto seconds_until = [this](Exchange::Clock::time_point time) {
    return std::chrono::duration<double>(time - arrival_).count();
  };
  EndedRequest request{status, seconds_until(Exchange::Clock::now())};
  if (!exchange) return request;
  request.usage = exchange->usage();
  if (const auto time = exchange->first_token_time())
    request.first_token_seconds = seconds_until(*time);
  request.is_cut_short = !exchange->is_complete();
  return request;
}

}  // namespace kiln::serve
