#pragma once

// What one rank may send another, or a stranger either of them.

#include <sys/socket.h>
#include <unistd.h>

#include "core/check.h"
#include "distributed/handshake.h"
#include "distributed/heartbeat.h"

namespace kiln::test {

inline std::array<Descriptor, 2> socket_pair() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) != 0) fail("no socket pair");
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

/// The bytes of one message of each kind that has a body.
inline std::string sample_rank_messages() {
  using Kind = distributed::Message::Kind;
  auto [ours, theirs] = socket_pair();
  distributed::Connection connection(std::move(ours));
  connection.send(message_of(Kind::kHello, distributed::Hello{0, 1, 2}));
  connection.send(message_of(Kind::kHeartbeat, distributed::Heartbeat{1, 1, 1, 1}));
  connection.send({Kind::kData, 0, distributed::packed({"address", ""})});
  connection.send({Kind::kEnd, 1, "reason"});
  std::string bytes(1024, '\0');
  bytes.resize(read(theirs.get(), bytes.data(), bytes.size()));
  return bytes;
}

/// Sends the file through a socket, and reads each message as the rendezvous and the watchdog
/// would.
inline void receive_rank_messages(const Path& file) {
  using Kind = distributed::Message::Kind;
  auto [ours, theirs] = socket_pair();
  const MappedFile bytes(file);
  if (write(theirs.get(), bytes.text().data(), bytes.text().size()) < 0) fail("cannot send");
  shutdown(theirs.get(), SHUT_WR);
  distributed::Connection connection(std::move(ours));
  distributed::HangDetector hangs(2, 1);
  while (const auto message = connection.await(distributed::in_seconds(5))) {
    const auto hello = hello_in(*message, 0);
    if (hello && distributed::JobSecret().accepts(hello->proof, Kind::kHello, {}, *hello))
      fail("a forged hello was accepted");
    if (const auto beat = message->as<distributed::Heartbeat>(Kind::kHeartbeat))
      hangs.note(1, *beat);
    std::ignore = hangs.after(20);
    std::ignore = distributed::unpacked(message->body);
  }
}

}  // namespace kiln::test
