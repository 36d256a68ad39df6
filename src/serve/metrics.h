#pragma once

#include <array>
#include <map>
#include <mutex>
#include "serve/answer.h"

namespace kiln::serve {

/// A request that has ended, however it did.
struct EndedRequest {
  int status = 0;
  double seconds = 0;
  std::optional<Usage> usage{};  ///< If it reached the model.
  std::optional<double> first_token_seconds{};
  bool is_cut_short = false;  ///< The client left, or the model failed within a stream.
};

/// Totals over all requests. Threads may share it.
class Metrics {
 public:
  static constexpr const char* kContentType = "text/plain; version=0.0.4; charset=utf-8";

  void add(const EndedRequest& request);
  /// In Prometheus's text format.
  [[nodiscard]] std::string text(int64_t answers_in_progress) const;

 private:
  struct Histogram {
    static constexpr std::array<double, 14> kBounds{0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1,
                                                    2.5,  5,     10,   25,  50,   100, 250};

    void add(double seconds);
    [[nodiscard]] std::string text(std::string_view name, std::string_view help) const;

    std::array<int64_t, kBounds.size()> within{};
    int64_t count = 0;
    double sum = 0;
  };

  mutable std::mutex mutex_;
  std::map<int, int64_t> by_status_;
  Usage tokens_;
  Histogram first_token_, whole_;
};

}  // namespace kiln::serve
