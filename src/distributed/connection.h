#pragma once

#include <optional>

#include "distributed/socket.h"

namespace kiln::distributed {

struct Message {
  enum class Kind : uint8_t {
    kHello,    ///< To rank 0: who is calling.
    kWelcome,  ///< From it: this is the right place.
    kStart,    ///< From it: all have come.
    kBeat,     ///< A sign of life.
    kData,
    kEnd,  ///< To rank 0: this rank has failed. From it: the run is over. Has a status and a
           ///< reason.
  };

  Kind kind{};
  uint8_t status = 0;
  std::string body{};
};

/// Messages over one socket. Only `await` waits.
class Connection {
 public:
  explicit Connection(Descriptor socket) : socket_(std::move(socket)) {}

  /// What the socket cannot take now goes out in later calls to `pump`.
  void send(const Message& message);
  /// Writes and reads what can be. Returns whether any bytes came.
  bool pump();
  /// The next whole message. Bytes that are none, or one over `most_bytes`, close the link.
  [[nodiscard]] std::optional<Message> take(uint32_t most_bytes = UINT32_MAX);
  /// Nothing if the link closes or the time runs out.
  [[nodiscard]] std::optional<Message> await(Clock::time_point deadline);

  /// Messages that came before may still be taken.
  [[nodiscard]] bool is_closed() const { return !socket_; }
  [[nodiscard]] bool has_unsent() const { return !out_.empty(); }
  /// What to wait for before the next `pump`.
  [[nodiscard]] pollfd events() const;

 private:
  void flush();

  Descriptor socket_;
  std::string in_, out_;
  std::size_t sent_ = 0;  ///< Of `out_`.
};

}  // namespace kiln::distributed
