#pragma once

// TCP sockets that never block.

#include <poll.h>

#include <chrono>
#include <string>
#include <vector>

#include "distributed/launch.h"

namespace kiln::distributed {

using Clock = std::chrono::steady_clock;

/// Whether `host` is localhost or a loopback address. A machine often resolves its own name to
/// loopback, where others could not reach it, so the name is not looked up.
[[nodiscard]] bool is_loopback(const std::string& host);

[[nodiscard]] Clock::time_point in_seconds(double seconds);
/// Returns when a socket is ready, the deadline has passed or a signal has arrived.
void wait_for(std::span<pollfd> sockets, Clock::time_point deadline);

/// Listens so that others can reach this machine as `host`: on loopback alone if that is what
/// `host` is, and otherwise on every interface. Port 0 takes a free one.
[[nodiscard]] Descriptor listen_as(const std::string& host, int port);
[[nodiscard]] int port_of(const Descriptor& listener);
/// Returns the address of this end of a connection. That of a Unix socket counts as loopback.
[[nodiscard]] std::string own_address(const Descriptor& socket);
/// Returns an empty descriptor if no connection is waiting.
[[nodiscard]] Descriptor accept_from(const Descriptor& listener);
/// On failure it throws an Error that has only the reason, for the caller to add the address.
[[nodiscard]] Descriptor connect_to(const std::string& host, int port, Clock::time_point deadline);

[[nodiscard]] std::string machine_name();
/// Returns this machine's IPv4 addresses, other than loopback.
[[nodiscard]] std::vector<std::string> machine_addresses();

}  // namespace kiln::distributed
