#pragma once

#include <atomic>
#include <mutex>
#include <string>
#include <string_view>

namespace kiln::serve {

/// A request's body as it arrives. All bodies share one limit, which leaves small ones alone, so
/// that large requests can neither fill the memory nor keep ordinary ones out.
class RequestBody {
 public:
  static constexpr std::size_t kLongest = 8 << 20;

  /// What the bodies of one server share.
  struct Budget {
    std::atomic<std::size_t> large_bytes = 0;
    std::mutex parsing;
  };

  explicit RequestBody(Budget& budget) : budget_(budget) {}
  RequestBody(const RequestBody&) = delete;
  RequestBody& operator=(const RequestBody&) = delete;
  ~RequestBody() { budget_.large_bytes -= counted_; }

  /// Throws an HttpError if no body may have this size.
  static void check_size(std::size_t size);
  /// Throws an HttpError, and keeps none of the bytes, if they exceed a limit.
  void append(std::string_view bytes);

  /// Returns `parse(text)`. JSON and tokens take many times the memory of their text, so large
  /// bodies are parsed one at a time.
  template <class Parse>
  [[nodiscard]] auto parsed(const Parse& parse) const {
    std::unique_lock turn(budget_.parsing, std::defer_lock);
    if (counted_ > 0) turn.lock();
    return parse(std::string_view(text_));
  }

 private:
  Budget& budget_;
  std::string text_;
  std::size_t counted_ = 0;  ///< This body's part of `large_bytes`.
};

}  // namespace kiln::serve
