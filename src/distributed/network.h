#pragma once

// Messages between ranks, over Asio's TCP sockets. A call whose socket fails throws
// std::system_error.

#include <asio/awaitable.hpp>
#include <asio/cancel_after.hpp>
#include <asio/co_spawn.hpp>
#include <asio/io_context.hpp>
#include <asio/ip/tcp.hpp>
#include <asio/use_future.hpp>
#include <cstring>

#include "distributed/launch.h"

namespace kiln::distributed {

using Socket = asio::ip::tcp::socket;
using Listener = asio::ip::tcp::acceptor;
template <class T = void>
using Task = asio::awaitable<T>;
using Clock = std::chrono::steady_clock;

[[nodiscard]] inline Clock::duration duration_of(double seconds) {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

/// A rank's sockets to other ranks, with the context in which their work runs.
struct Links {
  std::unique_ptr<asio::io_context> io = std::make_unique<asio::io_context>();
  std::vector<Socket> sockets{};

  /// Runs a task to its end, and cancels it if that takes too long.
  template <class T>
  T run(Task<T> task, double seconds) {
    auto result = asio::co_spawn(*io, std::move(task),
                                 asio::cancel_after(duration_of(seconds), asio::use_future));
    io->restart();
    io->run();
    return result.get();
  }
};

struct Message {
  enum class Kind : uint8_t {
    kChallenge,  ///< The first four kinds are those of handshake.h.
    kHello,
    kWelcome,
    kStart,
    kAddresses,  ///< Where ranks listen for the mesh, as text.
    kHeartbeat,  ///< The body is a `Heartbeat`.
    /// A rank tells rank 0 that it has failed, or rank 0 tells the others that the run is over. It
    /// carries an exit status, and the reason as its body.
    kEnd,
  };

  // GCC 12 destroys an aggregate twice if it is made inside a co_await, so this has constructors.
  Message() = default;
  explicit Message(Kind of_kind, std::string text = {}, uint8_t exit_status = 0)
      : kind(of_kind), status(exit_status), body(std::move(text)) {}

  /// Returns the body as a T, if the message is of that kind and size.
  template <class T>
  [[nodiscard]] std::optional<T> as(Kind expected) const {
    if (kind != expected || body.size() != sizeof(T)) return std::nullopt;
    T value;
    std::memcpy(static_cast<void*>(&value), body.data(), sizeof value);
    return value;
  }

  Kind kind{};
  uint8_t status = 0;
  std::string body;
};

template <class T>
[[nodiscard]] Message message_of(Message::Kind kind, const T& value) {
  return Message(kind, std::string(bytes_of_value(value)));
}

/// The longest message is the list of all ranks' addresses.
inline constexpr uint32_t kLongestMessage = 256 * kMostRanks;

Task<> send(Socket& socket, Message message);
/// Bytes that are not a message, or one longer than `most_bytes`, count as a failed socket.
Task<Message> receive(Socket& socket, uint32_t most_bytes = kLongestMessage);

/// Listens so that others can reach this machine as `host`: on loopback alone if that is what
/// `host` is, and otherwise on every interface. Port 0 takes a free one.
[[nodiscard]] Listener listen_as(asio::io_context& io, const std::string& host, int port);
Task<Socket> accept_from(Listener& listener);
Task<> connect_to(Socket& socket, std::string host, int port);

/// Whether `host` is localhost or a loopback address. A machine often resolves its own name to
/// loopback, where others could not reach it, so the name is not looked up.
[[nodiscard]] bool is_loopback(const std::string& host);
/// Returns the address of this end of a connection.
[[nodiscard]] std::string own_address(const Socket& socket);
/// Returns this machine's name, and then its IPv4 addresses other than loopback.
[[nodiscard]] std::vector<std::string> machine_addresses();

}  // namespace kiln::distributed
