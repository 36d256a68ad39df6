#pragma once

#include "serve/answer.h"
#include "serve/scheduler.h"

namespace kiln::serve {

/// One request, from its place in the queue to the last byte of its answer. Destroying it cancels
/// what is left.
class Exchange {
 public:
  using Clock = std::chrono::steady_clock;

  /// Rejects a request that could never run, and throws an HttpError if there is no room for it.
  Exchange(ApiRequest request, Scheduler& scheduler);

  [[nodiscard]] bool is_streamed() const { return request_.stream; }
  [[nodiscard]] bool is_complete() const { return answer_.is_complete(); }
  [[nodiscard]] const Usage& usage() const { return answer_.usage(); }
  [[nodiscard]] std::optional<Clock::time_point> first_token_time() const {
    return first_token_time_;
  }
  /// Returns the answer's next bytes. It waits for them only briefly, so that the caller can notice
  /// a client that has left. Throws if the model has failed.
  [[nodiscard]] std::string next_bytes();

 private:
  ApiRequest request_;
  Answer answer_;
  std::unique_ptr<Scheduler::Ticket> ticket_;
  std::optional<Clock::time_point> first_token_time_;
};

}  // namespace kiln::serve
