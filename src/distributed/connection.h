#pragma once

#include <optional>

#include "distributed/socket.h"

namespace kiln::distributed {

struct Message {
  enum class Kind : uint8_t {
    kHello,      ///< A rank introduces itself to rank 0.
    kWelcome,    ///< Rank 0 confirms that the caller has reached the right run.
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
};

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
  [[nodiscard]] std::optional<Message> take(uint32_t most_bytes = UINT32_MAX);
  /// Waits for the next message. Returns nothing if the connection closes or the deadline passes.
  [[nodiscard]] std::optional<Message> await(Clock::time_point deadline);

  /// Messages that arrived before the connection closed can still be taken.
  [[nodiscard]] bool is_closed() const { return !socket_; }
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
