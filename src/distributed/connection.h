#pragma once

#include <optional>

#include "distributed/socket.h"

namespace kiln::distributed {

struct Message {
  enum class Kind : uint8_t {
    kChallenge,  ///< These three are the handshake. See handshake.h.
    kHello,
    kWelcome,
    kStart,      ///< Rank 0 says that all ranks have joined.
    kHeartbeat,  ///< The body is a `Heartbeat`.
    kData,       ///< The body is a message or a reply of `ControlPlane::exchange`.
    /// A rank tells rank 0 that it has failed, or rank 0 tells the others that the run is over. It
    /// carries an exit status, and the reason as its body.
    kEnd,
  };

  Kind kind{};
  uint8_t status = 0;
  std::string body{};

  /// Returns the body as a T, if the message is of that kind and size.
  template <class T>
  [[nodiscard]] std::optional<T> as(Kind expected) const {
    if (kind != expected || body.size() != sizeof(T)) return std::nullopt;
    T value;
    std::memcpy(static_cast<void*>(&value), body.data(), sizeof value);
    return value;
  }
};

template <class T>
[[nodiscard]] Message message_of(Message::Kind kind, const T& value) {
  return {kind, 0, std::string(bytes_of_value(value))};
}

/// Joins strings into one, with each string's size on a line before it.
[[nodiscard]] std::string packed(const std::vector<std::string>& texts);
[[nodiscard]] std::vector<std::string> unpacked(std::string_view all);

/// The longest message is a rank's list of addresses, with one for each other rank.
inline constexpr uint32_t kLongestMessage = 256 * kMostRanks;

/// Sends and receives whole messages over one socket. No call blocks, except `await`.
class Connection {
 public:
  explicit Connection(Descriptor socket) : socket_(std::move(socket)) {}

  /// What the socket cannot take now goes out in later calls to `transfer`.
  void send(const Message& message);
  /// Writes and reads as much as the socket allows without blocking. Returns whether any bytes
  /// arrived.
  bool transfer();
  /// Returns the next message, if all of it has arrived. Bytes that are not a message, or a message
  /// longer than `most_bytes`, close the connection.
  [[nodiscard]] std::optional<Message> take(uint32_t most_bytes = kLongestMessage);
  /// Waits for the next message. Returns nothing if the connection closes or the deadline passes.
  [[nodiscard]] std::optional<Message> await(Clock::time_point deadline);

  /// Messages that arrived before the connection closed can still be taken.
  [[nodiscard]] bool is_closed() const { return !socket_; }
  [[nodiscard]] std::string own_address() const { return distributed::own_address(socket_); }
  [[nodiscard]] bool has_unsent() const { return !out_.empty(); }
  /// Returns the events to poll for before the next `transfer`.
  [[nodiscard]] pollfd events() const;

 private:
  void flush();

  Descriptor socket_;
  std::string in_, out_;
  std::size_t sent_ = 0;  ///< The bytes of `out_` that have been sent.
};

}  // namespace kiln::distributed
