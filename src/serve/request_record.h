#pragma once

#include "serve/exchange.h"
#include "serve/metrics.h"

namespace kiln::serve {

/// Lives as long as a request does, and then adds it to the metrics and the log. Its line has
/// neither the prompt nor the answer.
class RequestRecord {
 public:
  /// `route` is the method and the path, as the client sent them.
  RequestRecord(std::string_view route, Metrics& metrics, bool logs);
  RequestRecord(const RequestRecord&) = delete;
  RequestRecord& operator=(const RequestRecord&) = delete;
  ~RequestRecord();

  int status = 0;
  std::shared_ptr<const Exchange> exchange;  ///< If it has reached the model.

 private:
  [[nodiscard]] EndedRequest ended() const;

  std::string route_;
  Metrics& metrics_;
  bool logs_;
  Exchange::Clock::time_point arrival_ = Exchange::Clock::now();
};

}  // namespace kiln::serve
