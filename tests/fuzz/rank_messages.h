#pragma once

// What one rank may send another, or a stranger either of them.

#include <sys/socket.h>
#include <unistd.h>

#include "core/check.h"
#include "distributed/handshake.h"
#include "distributed/heartbeat.h"

namespace kiln::test {

/// Adds one end of a connection to `links`, and returns the other.
inline Descriptor connect_pair(distributed::Links& links) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) != 0) fail("no socket pair");
  links.sockets.emplace_back(*links.io, asio::ip::tcp::v4(), ends[0]);
  return Descriptor(ends[1]);
}

/// The bytes of the messages whose bodies are parsed.
inline std::string sample_rank_messages() {
  using distributed::Message;
  distributed::Links links;
  const Descriptor theirs = connect_pair(links);
  for (const Message& message :
       {message_of(Message::Kind::kHeartbeat, distributed::Heartbeat{1, 1, 1, 1}),
        Message(Message::Kind::kAddresses, distributed::Invitation{1, 2, {"host"}, "0f"}.text()),
        Message(Message::Kind::kEnd, "reason", 1)})
    links.run(send(links.sockets[0], message), 5);
  std::string bytes(1024, '\0');
  bytes.resize(read(theirs.get(), bytes.data(), bytes.size()));
  return bytes;
}

/// Sends the file through a socket, and reads each message as the mesh and the watchdog would.
inline void receive_rank_messages(const Path& file) {
  using distributed::Message;
  distributed::Links links;
  const Descriptor theirs = connect_pair(links);
  const MappedFile bytes(file);
  if (write(theirs.get(), bytes.text().data(), bytes.text().size()) < 0) fail("cannot send");
  shutdown(theirs.get(), SHUT_WR);
  distributed::HangDetector hangs(2, 1);
  while (true) {
    Message message;
    try {
      message = links.run(distributed::receive(links.sockets[0]), 5);
    } catch (const std::system_error&) {
      return;
    }
    if (const auto beat = message.as<distributed::Heartbeat>(Message::Kind::kHeartbeat))
      hangs.note(1, *beat);
    std::ignore = hangs.after(20);
    std::ignore = distributed::Invitation::read(message.body);
  }
}

}  // namespace kiln::test
