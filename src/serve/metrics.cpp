#include "serve/metrics.h"

namespace kiln::serve {
namespace {

std::string heading(std::string_view name, std::string_view type, std::string_view help) {
  return fmt::format("# HELP kiln_{0} {1}\n# TYPE kiln_{0} {2}\n", name, help, type);
}

std::string single(std::string_view name, std::string_view type, std::string_view help,
                   int64_t value) {
  return fmt::format("{}kiln_{} {}\n", heading(name, type, help), name, value);
}

}  // namespace

void Metrics::Histogram::add(double seconds) {
  for (std::size_t i = 0; i < kBounds.size(); ++i) within.at(i) += seconds <= kBounds.at(i) ? 1 : 0;
  ++count;
  sum += seconds;
}

std::string Metrics::Histogram::text(std::string_view name, std::string_view help) const {
  std::string lines = heading(name, "histogram", help);
  for (std::size_t i = 0; i < kBounds.size(); ++i)
    lines += fmt::format("kiln_{}_bucket{{le=\"{}\"}} {}\n", name, kBounds.at(i), within.at(i));
  return lines +
         fmt::format("kiln_{0}_bucket{{le=\"+Inf\"}} {1}\nkiln_{0}_sum {2}\nkiln_{0}_count {1}\n",
                     name, count, sum);
}

void Metrics::add(const EndedRequest& request) {
  const std::scoped_lock lock(mutex_);
  ++by_status_[request.status];
  if (!request.usage) return;
  tokens_.prompt += request.usage->prompt;
  tokens_.cached += request.usage->cached;
  tokens_.completion += request.usage->completion;
  if (request.first_token_seconds) first_token_.add(*request.first_token_seconds);
  if (!request.is_cut_short) whole_.add(request.seconds);
}

std::string Metrics::text(int64_t answers_in_progress) const {
  const std::scoped_lock lock(mutex_);
  std::string lines = heading("requests_total", "counter", "Requests that have ended.");
  for (const auto& [status, count] : by_status_)
    lines += fmt::format("kiln_requests_total{{status=\"{}\"}} {}\n", status, count);
  return lines +
         single("answers_in_progress", "gauge", "Answers that run or wait.", answers_in_progress) +
         single("prompt_tokens_total", "counter", "Tokens of prompts.", tokens_.prompt) +
         single("cached_tokens_total", "counter", "Tokens of prompts that came from the cache.",
                tokens_.cached) +
         single("completion_tokens_total", "counter", "Tokens of answers.", tokens_.completion) +
         first_token_.text("time_to_first_token_seconds",
                           "From a request's arrival to its first token.") +
         whole_.text("answer_duration_seconds",
                     "From a request's arrival to the end of its whole answer.");
}

}  // namespace kiln::serve
