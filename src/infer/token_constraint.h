#pragma once

#include <chrono>
#include <cstdint>
#include <span>

namespace kiln {

/// Says which tokens may come next in one answer. Finding that out can be slow, and the generator
/// has other answers to serve, so the work belongs on another thread.
class TokenConstraint {
 public:
  using Clock = std::chrono::steady_clock;
  enum class State : uint8_t { kReady, kPending, kStuck };

  TokenConstraint() = default;
  TokenConstraint(const TokenConstraint&) = delete;
  TokenConstraint& operator=(const TokenConstraint&) = delete;
  /// Must not wait for work that is under way.
  virtual ~TokenConstraint() = default;

  /// Waits for the next token's mask, but not beyond the deadline. The answer sits out the steps
  /// while it is pending, and ends with `Finish::kConstraintFailed` if it is stuck.
  [[nodiscard]] virtual State await_mask(Clock::time_point deadline) = 0;
  /// Once it is ready: id i is allowed if bit i mod 32 of word i / 32 is set, as at least one is.
  /// Ids beyond its end are not allowed.
  [[nodiscard]] virtual std::span<const int32_t> mask() const = 0;
  /// Takes the token that was drawn under the mask, and starts on the next mask.
  virtual void accept(int32_t id) = 0;
};

}  // namespace kiln
